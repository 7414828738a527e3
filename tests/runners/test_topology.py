import pytest

from torchext import runners
from torchext.errors import UsageError
from torchext.runners.topology import visible_gpus

# gfx_target_version, simd_count, simd_per_cu
GPUS = {
    "cpu": (0, 0, 0),
    "mi250": (90010, 416, 4),
    "mi300x": (90402, 1216, 4),
    "mi300a": (90402, 912, 4),
    "mi355x": (90500, 1024, 4),
    "rx7900xtx": (110000, 192, 2),
    "future": (130000, 128, 2),
}


def make_sysfs(root, *names):
    (root / "dev/dri").mkdir(parents=True)
    for index, name in enumerate(names):
        version, simds, per_unit = GPUS[name]
        directory = root / f"sys/class/kfd/kfd/topology/nodes/{index}"
        directory.mkdir(parents=True)
        (directory / "properties").write_text(
            f"cpu_cores_count 0\nsimd_count {simds}\nsimd_per_cu {per_unit}\ngfx_target_version {version}\n"
            f"drm_render_minor {128 + index}\nunique_id {0xABC0 + index << 48}\n"
        )
        (root / f"dev/dri/renderD{128 + index}").touch()


def names(root, **environ):
    return [gpu.name for gpu in visible_gpus(environ, root)]


def test_gpus_are_named_from_their_target_and_units(tmp_path):
    make_sysfs(tmp_path, *GPUS)
    assert names(tmp_path) == ["mi250", "mi300x", "mi300a", "mi355x", "rx7900xtx", "gfx1300-32cu"]


def test_nodes_are_in_numeric_order(tmp_path):
    make_sysfs(tmp_path, "cpu", "cpu", *["mi250"] * 8, "mi300x")
    assert names(tmp_path)[-1] == "mi300x"


def test_a_machine_without_the_driver_has_none(tmp_path):
    assert names(tmp_path) == []


def test_gpus_that_a_container_was_not_given_are_left_out(tmp_path):
    make_sysfs(tmp_path, "mi250", "mi300x", "mi355x")
    (tmp_path / "dev/dri/renderD128").unlink()
    (tmp_path / "sys/class/kfd/kfd/topology/nodes/1/properties").unlink()
    assert names(tmp_path, HIP_VISIBLE_DEVICES="0") == ["mi355x"]


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"HIP_VISIBLE_DEVICES": "2, 0"}, ["mi355x", "mi250"]),
        ({"CUDA_VISIBLE_DEVICES": "1"}, ["mi300x"]),
        ({"HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "1"}, ["mi250"]),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}, ["mi355x"]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-ABC2000000000000"}, ["mi300x"]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-abc"}, []),
        ({"ROCR_VISIBLE_DEVICES": ""}, []),
        ({"HIP_VISIBLE_DEVICES": "-1"}, []),
        ({"HIP_VISIBLE_DEVICES": "1,9,0"}, ["mi300x"]),
        ({"HIP_VISIBLE_DEVICES": "1,1"}, ["mi300x"]),
        ({"HIP_VISIBLE_DEVICES": "2", "HSA_OVERRIDE_GFX_VERSION": "9.4.2"}, ["gfx942-256cu"]),
    ],
)
def test_visibility_variables_are_honoured(tmp_path, environ, expected):
    make_sysfs(tmp_path, "cpu", "mi250", "mi300x", "mi355x")
    assert names(tmp_path, **environ) == expected


def test_a_named_gpu_stands_for_a_node_of_the_given_size():
    assert [gpu.name for gpu in runners.detect("MI300A", 4).gpus] == ["mi300a"] * 4


@pytest.mark.parametrize(
    ("arch", "gpus"), [("mi250,mi300x", None), (None, 2), ("mi250", 0), ("mi301x", None)]
)
def test_an_impossible_node_is_refused(arch, gpus):
    with pytest.raises(UsageError):
        runners.detect(arch, gpus)
