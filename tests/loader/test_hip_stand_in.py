"""The tests' HIP library refuses what HIP 6.3.3 refuses, with the same codes. Other tests rest on that."""

import ast

from support.fake_hip import MI300X, FakeNode
from support.stock_kernels import packed, stock_bundle, stock_slice

PROGRAM = """
    import ctypes as c, pathlib, sys
    from support.fake_hip import hip

    module, function = c.c_void_p(), c.c_void_p()
    images = [pathlib.Path(path).read_bytes() for path in sys.argv[1:]]
    loads = [hip().hipModuleLoadData(c.byref(module), image) for image in images]
    names = [hip().hipModuleGetFunction(c.byref(function), module, name) for name in (b"other", b"total")]

    values, size = (c.c_uint64 * 5)(1, 2, 3, 4, 5), c.c_size_t(40)
    listed = (c.c_void_p * 5)(*range(c.addressof(values), c.addressof(values) + 40, 8))
    extra = (c.c_void_p * 5)(1, c.addressof(values), 2, c.addressof(size), 3)

    def launch(grid=1, block=256, lds=16, parameters=listed, extra=None):
        return hip().hipModuleLaunchKernel(function, grid, 1, 1, block, 1, 1, lds, None, parameters, extra)

    launches = [launch(), launch(parameters=None, extra=extra), launch(extra=extra)]
    print((loads, names, [*launches, launch(lds=65537), launch(grid=0), launch(block=512)]))
"""


def test_the_stand_in_answers_as_hip_does(tmp_path):
    code, other = stock_slice("gfx942").code, stock_slice("gfx90a").code
    device = "hipv4-amdgcn-amd-amdhsa--"
    images = [
        (stock_bundle("gfx90a").to_bytes(), 209),
        (stock_bundle("gfx942:xnack+").to_bytes(), 209),
        (packed([(device + "gfx942", other)]), 209),
        (packed([*((f"{device}gfx{index}", b"") for index in range(90)), (device + "gfx942", code)]), 1),
        (b"garbage" * 1000, 200),
        (code, 0),
        (stock_bundle("gfx90a", "gfx942").to_bytes(), 0),
    ]
    paths = [tmp_path / str(index) for index in range(len(images))]
    for path, (image, _) in zip(paths, images, strict=True):
        path.write_bytes(image)
    node = FakeNode(tmp_path, [MI300X])
    loads, names, launches = ast.literal_eval(node.run(PROGRAM, *paths).stdout)
    assert (loads, names, launches) == ([status for _, status in images], [500, 0], [0, 0, 1, 1, 9, 719])
    listed, as_extra = node.launches()
    assert listed.image == code
    assert [argument[0] for argument in listed.arguments] == [1, 2, 3, 4, 5]
    assert as_extra.arguments == listed.arguments
