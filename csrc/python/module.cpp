// torchext.bundle._shim: the loader, for Python. _shim.pyi describes each function.
#include "python.h"

#include "bundle.h"
#include "code_object.h"
#include "hip.h"
#include "signature.h"
#include "target_id.h"

namespace torchext::python {

void raise(const Error& error) {
  const char* name = "HipError";
  if (error.status == TORCHEXT_BAD_ARGUMENT) name = "UsageError";
  if (error.status == TORCHEXT_BAD_BUNDLE) name = "BundleError";
  if (error.status == TORCHEXT_NO_HIP || error.status == TORCHEXT_NO_DEVICE) name = "UnsupportedError";
  Object type = own(PyObject_GetAttrString(own(PyImport_ImportModule("torchext.errors")).get(), name));
  Object evidence = tuple_of(error.evidence, [](const std::string& line) { return text(line); });
  Object hint = error.hint.empty() ? none() : text(error.hint);
  Object positional = own(PyTuple_Pack(1, text(error.message).get()));
  Object named = own(Py_BuildValue("{sOsO}", "evidence", evidence.get(), "hint", hint.get()));
  PyErr_SetObject(type.get(), own(PyObject_Call(type.get(), positional.get(), named.get())).get());
}

namespace {

Bytes contents(PyObject* object) {
  char* data = nullptr;
  Py_ssize_t size = 0;
  if (PyBytes_AsStringAndSize(object, &data, &size)) throw Raised{};
  return {data, static_cast<size_t>(size)};
}

Object exact(Bytes value) { return text(value, "strict"); }

PyObject* read_bundle(PyObject*, PyObject* data) {
  return guarded([&] {
    const Bundle bundle = torchext::read_bundle(contents(data));
    Object signature = tuple_of(bundle.signature, [](const Argument& argument) {
      return own(PyTuple_Pack(2, exact(argument.name).get(), exact(argument.type).get()));
    });
    Object slices = tuple_of(bundle.slices, [](const Slice& slice) {
      const Launch& launch = slice.launch;
      return own(Py_BuildValue("OO(OIIIIIO)", exact(slice.target).get(), bytes(slice.code).get(),
                               exact(launch.symbol).get(), launch.warps, launch.wave_size, launch.lds, launch.scratch,
                               launch.scratch_align, launch.cooperative ? Py_True : Py_False));
    });
    Object notes = bundle.foreign ? none() : exact(bundle.notes);
    return own(PyTuple_Pack(4, exact(bundle.name).get(), signature.get(), slices.get(), notes.get()));
  });
}

PyObject* read_code_object(PyObject*, PyObject* code) {
  return guarded([&] {
    const CodeObject object = torchext::read_code_object(contents(code));
    Object undefined = tuple_of(object.undefined, [](Bytes name) { return text(name); });
    return own(Py_BuildValue("IIOOOO", object.flags, object.abi_version, bytes(object.text).get(),
                             bytes(object.comment).get(), bytes(object.metadata).get(), undefined.get()));
  });
}

PyObject* count_hidden_arguments(PyObject*, PyObject* arguments) {
  return guarded([&] {
    PyObject *code, *symbol, *pairs;
    if (!PyArg_ParseTuple(arguments, "SUO!", &code, &symbol, &PyTuple_Type, &pairs)) throw Raised{};
    std::vector<Argument> signature;
    for (Py_ssize_t i = 0; i < PyTuple_Size(pairs); ++i) {
      PyObject *name, *type;
      if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, i), "UU", &name, &type)) throw Raised{};
      signature.push_back({utf8(name), utf8(type)});
    }
    const KernelLayout layout = read_kernel_layout(contents(code), utf8(symbol));
    return own(PyLong_FromSize_t(torchext::count_hidden_arguments(signature, layout)));
  });
}

PyObject* select_target(PyObject*, PyObject* arguments) {
  return guarded([&] {
    PyObject *names, *device;
    if (!PyArg_ParseTuple(arguments, "O!U", &PyTuple_Type, &names, &device)) throw Raised{};
    std::vector<Bytes> targets;
    for (Py_ssize_t i = 0; i < PyTuple_Size(names); ++i) targets.push_back(utf8(PyTuple_GetItem(names, i)));
    std::optional<size_t> index = torchext::select_target(targets, utf8(device));
    return index ? own(PyLong_FromSize_t(*index)) : none();
  });
}

PyObject* hip_runtime(PyObject*, PyObject*) {
  return guarded([] {
    int version = 0;
    without_gil([&] { version = Hip::get().version(); });
    return own(Py_BuildValue("Oi", own(PyUnicode_DecodeFSDefault(Hip::get().path().c_str())).get(), version));
  });
}

PyObject* hip_devices(PyObject*, PyObject*) {
  return guarded([] {
    std::vector<Device> devices;
    without_gil([&] {
      const Hip& hip = Hip::get();
      for (int index = 0, count = hip.device_count(); index < count; ++index) devices.push_back(hip.device(index));
    });
    return tuple_of(devices, [](const Device& device) {
      return own(Py_BuildValue("iOOK{sisKsisisisi}", device.index, text(device.name).get(),
                               text(device.target_id).get(), static_cast<unsigned long long>(device.memory),
                               "compute_units", device.compute_units, "lds",
                               static_cast<unsigned long long>(device.lds), "wave_size", device.wave_size,
                               "registers", device.registers, "threads_per_unit", device.threads_per_unit,
                               "threads_per_block", device.threads_per_block));
    });
  });
}

int initialize(PyObject* module) {
  Object done(guarded([&] {
    if (PyModule_AddObjectRef(module, "Launcher", make_launcher_type().get()) ||
        PyModule_AddIntConstant(module, "MAX_BYTES", kMaxBundleBytes)) {
      throw Raised{};
    }
    return none();
  }));
  return done ? 0 : -1;
}

PyMethodDef methods[] = {
    {"read_bundle", read_bundle, METH_O, nullptr},
    {"read_code_object", read_code_object, METH_O, nullptr},
    {"count_hidden_arguments", count_hidden_arguments, METH_VARARGS, nullptr},
    {"select_target", select_target, METH_VARARGS, nullptr},
    {"hip_runtime", hip_runtime, METH_NOARGS, nullptr},
    {"hip_devices", hip_devices, METH_NOARGS, nullptr},
    {},
};
PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(initialize)}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_shim", nullptr, 0, methods, slots, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace torchext::python

PyMODINIT_FUNC PyInit__shim() { return PyModuleDef_Init(&torchext::python::definition); }
