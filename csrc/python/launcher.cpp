// _shim.Launcher: turns Python values into kernel arguments, refusing those that the code would misread.
#include "python.h"

#include <climits>
#include <cstring>

#include "kernel.h"

namespace torchext::python {
namespace {

using Type = ArgumentType;

std::string shown(PyObject* object) { return std::string(utf8(own(PyObject_Str(object)).get())); }

std::string type_name(PyObject* object) {
  return shown(own(PyObject_GetAttrString(reinterpret_cast<PyObject*>(Py_TYPE(object)), "__name__")).get());
}

// Clears the pending exception if it only says that a value has the wrong type or size.
void forgive_conversion() {
  for (PyObject* kind : {PyExc_TypeError, PyExc_OverflowError, PyExc_AttributeError}) {
    if (PyErr_ExceptionMatches(kind)) return PyErr_Clear();
  }
  throw Raised{};
}

Object attribute(PyObject* object, const Object& name) {
  Object found(PyObject_GetAttr(object, name.get()));
  if (!found) forgive_conversion();
  return found;
}

Object call(PyObject* object, const Object& method) {
  Object result(PyObject_CallMethodObjArgs(object, method.get(), nullptr));
  if (!result) forgive_conversion();
  return result;
}

template <typename Bits, typename Real>
Bits bits_of(Real value) {
  Bits bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

Grid read_grid(PyObject* given) {
  auto refuse = [&] {
    return Error{TORCHEXT_BAD_ARGUMENT, shown(given) + " is not a grid", {},
                 "give one to three whole numbers of programs, none negative: kernel[(blocks,)](...)"};
  };
  const bool several = PyTuple_Check(given) || PyList_Check(given);
  Object axes = own(several ? PySequence_Tuple(given) : PyTuple_Pack(1, given));
  const Py_ssize_t count = PyTuple_Size(axes.get());
  if (count < 1 || count > 3) throw refuse();
  Grid grid = {1, 1, 1};
  for (Py_ssize_t i = 0; i < count; ++i) {
    const long long size = PyLong_AsLongLong(PyTuple_GetItem(axes.get(), i));
    if (size == -1 && PyErr_Occurred()) forgive_conversion();
    if (size < 0 || size > INT32_MAX) throw refuse();
    grid[i] = size;
  }
  return grid;
}

class Launcher {
 public:
  Launcher(Bytes data, PyObject* dtypes) : kernel_(std::string(data)) {
    kernel_.check_argument_count(PyTuple_Size(dtypes));
    for (size_t i = 0; i < kernel_.types().size(); ++i) {
      dtypes_.push_back({std::string(utf8(PyTuple_GetItem(dtypes, i))), nullptr});
    }
  }

  // Whether HIP may hold the kernel's code.
  bool used() const { return used_; }

  Object scratch_needed(Grid grid) {
    used_ = true;
    const Module* module = nullptr;
    without_gil([&] { module = &kernel_.load(); });
    Object size = own(PyLong_FromUnsignedLongLong(uint64_t{module->slice.launch.scratch} * grid[0]));
    Object rest = own(PyLong_FromUnsignedLongLong(uint64_t{grid[1]} * grid[2]));
    return own(PyNumber_Multiply(size.get(), rest.get()));
  }

  void launch(Grid grid, void* stream, void* scratch, PyObject* given) {
    const size_t count = PyTuple_Size(given);
    kernel_.check_argument_count(count);
    std::vector<Value> values(count);
    std::vector<void*> addresses(count);
    for (size_t i = 0; i < count; ++i) {
      values[i] = convert(i, PyTuple_GetItem(given, i));
      addresses[i] = &values[i].bits;
    }
    used_ = true;
    without_gil([&] {
      const Module& module = kernel_.load();
      for (size_t i = 0; i < count; ++i) {
        if (values[i].is_tensor) place(i, values[i], module.device);
      }
      kernel_.launch(module, grid, stream, addresses.data(), scratch);
    });
  }

 private:
  struct Value {
    uint64_t bits = 0;  // little-endian, so that a narrower argument is its first bytes
    bool is_tensor = false;
    long device = -1;
  };

  struct Dtype {
    std::string wanted;
    Object accepted;  // the last one seen, so that the usual check is one comparison
  };

  Value convert(size_t index, PyObject* object) {
    switch (kernel_.types()[index].kind) {
      case Type::kPointer:
        if (object == Py_None) return {};
        return PyLong_Check(object) ? Value{integer(index, object)} : tensor(index, object);
      case Type::kBool:
      case Type::kSigned:
      case Type::kUnsigned:
        return {integer(index, object)};
      default:
        return {real(index, object)};
    }
  }

  uint64_t integer(size_t index, PyObject* object) const {
    const Type& type = kernel_.types()[index];
    Object number(PyNumber_Index(object));
    if (!number) {
      forgive_conversion();
      throw kernel_.bad_argument(index, "needs an integer, and was given a " + type_name(object));
    }
    const unsigned width = type.kind == Type::kBool ? 1 : 8 * type.size;
    const bool is_signed = type.kind == Type::kSigned;
    const uint64_t bits = is_signed ? PyLong_AsLongLong(number.get()) : PyLong_AsUnsignedLongLong(number.get());
    const bool overflowed = bits == UINT64_MAX && PyErr_Occurred();
    if (overflowed) forgive_conversion();
    const uint64_t biased = is_signed ? bits + (uint64_t{1} << (width - 1)) : bits;
    if (overflowed || (width < 64 && biased >> width)) throw kernel_.bad_argument(index, "cannot hold " + shown(object));
    return bits;
  }

  uint64_t real(size_t index, PyObject* object) const {
    const double value = PyFloat_AsDouble(object);
    if (value == -1 && PyErr_Occurred()) {
      forgive_conversion();
      throw kernel_.bad_argument(index, "needs a float, and was given a " + type_name(object));
    }
    const Type::Kind kind = kernel_.types()[index].kind;
    if (kind == Type::kDouble) return bits_of<uint64_t>(value);
    if (kind == Type::kFloat) return bits_of<uint32_t>(static_cast<float>(value));
    // Truncated, not rounded, so that the kernel sees what Triton's launcher would give it.
    if (kind == Type::kBfloat) return bits_of<uint32_t>(static_cast<float>(value)) >> 16;
    Object packed(PyObject_CallMethod(own(PyImport_ImportModule("struct")).get(), "pack", "sd", "<e", value));
    if (!packed) {
      forgive_conversion();
      throw kernel_.bad_argument(index, "cannot hold " + shown(object));
    }
    return little_endian({PyBytes_AsString(packed.get()), 2}, 0, 2, "a half");
  }

  Value tensor(size_t index, PyObject* object) {
    Object address = call(object, data_ptr_);
    if (!address) {
      throw kernel_.bad_argument(index, "needs a tensor, an address or None, and was given a " + type_name(object));
    }
    check_dtype(index, object);
    if (kernel_.types()[index].within_2gib) check_storage(index, object);
    Value value{integer(index, address.get()), true};
    if (Object device = call(object, get_device_)) value.device = PyLong_AsLong(device.get());
    if (value.device == -1 && PyErr_Occurred()) throw Raised{};
    // An empty tensor has no address. One that has elements and no address is on the meta device.
    if (!value.bits) {
      Object elements = call(object, numel_);
      if (elements && PyObject_IsTrue(elements.get()) == 1) throw kernel_.bad_argument(index, "has no memory");
    }
    return value;
  }

  void check_dtype(size_t index, PyObject* object) {
    Dtype& dtype = dtypes_[index];
    if (dtype.wanted.empty()) return;
    Object given = attribute(object, dtype_);
    if (!given || given == dtype.accepted) return;
    const std::string name = shown(given.get());
    if (starts_with(name, "torch.") && name != dtype.wanted) {
      throw kernel_.bad_argument(index, "needs a tensor of " + dtype.wanted + ", and was given one of " + name);
    }
    dtype.accepted = std::move(given);
  }

  void check_storage(size_t index, PyObject* object) const {
    Object storage = call(object, untyped_storage_);
    Object size = storage ? call(storage.get(), nbytes_) : nullptr;
    if (size && integer(index, size.get()) > INT32_MAX) {
      throw kernel_.bad_argument(index, "has 2 GiB of storage or more, and its code uses 32-bit offsets",
                                 "build the kernel without that assumption");
    }
  }

  // Runs without the GIL.
  void place(size_t index, Value& value, const Device& device) const {
    if (!value.bits) return;
    if (value.device >= 0 && value.device != device.index) {
      const std::string owner = std::to_string(value.device);
      throw kernel_.bad_argument(index, "is on GPU " + owner + ", and the current one is " + device.label(),
                                 "launch inside `with torch.cuda.device(" + owner + "):`");
    }
    // Pinned host memory may have another address on the GPU.
    value.bits = Hip::get().device_address(value.bits);
    if (!value.bits) throw kernel_.bad_argument(index, "is not in memory that a GPU can reach", "move it to the GPU");
  }

  Kernel kernel_;
  bool used_ = false;
  std::vector<Dtype> dtypes_;
  const Object data_ptr_ = own(PyUnicode_InternFromString("data_ptr"));
  const Object dtype_ = own(PyUnicode_InternFromString("dtype"));
  const Object get_device_ = own(PyUnicode_InternFromString("get_device"));
  const Object numel_ = own(PyUnicode_InternFromString("numel"));
  const Object untyped_storage_ = own(PyUnicode_InternFromString("untyped_storage"));
  const Object nbytes_ = own(PyUnicode_InternFromString("nbytes"));
};

struct Instance {
  PyObject ob_base;
  Launcher* launcher;
};

Launcher*& launcher_of(PyObject* self) { return reinterpret_cast<Instance*>(self)->launcher; }

PyObject* create(PyTypeObject* type, PyObject* arguments, PyObject*) {
  return guarded([&] {
    const char* data;
    Py_ssize_t size;
    PyObject* dtypes;
    if (!PyArg_ParseTuple(arguments, "y#O!", &data, &size, &PyTuple_Type, &dtypes)) throw Raised{};
    Object self = own(PyType_GenericAlloc(type, 0));
    launcher_of(self.get()) = new Launcher(Bytes(data, size), dtypes);
    return self;
  });
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  // A used one is kept even at exit, since its launches may still be queued.
  if (Launcher* launcher = launcher_of(self); launcher && !launcher->used()) delete launcher;
  PyObject_Free(self);
  Py_DECREF(type);
}

PyObject* scratch_needed(PyObject* self, PyObject* grid) {
  return guarded([&] { return launcher_of(self)->scratch_needed(read_grid(grid)); });
}

PyObject* launch(PyObject* self, PyObject* arguments) {
  return guarded([&] {
    PyObject *grid, *values;
    unsigned long long stream, scratch;
    if (!PyArg_ParseTuple(arguments, "OKKO!", &grid, &stream, &scratch, &PyTuple_Type, &values)) throw Raised{};
    launcher_of(self)->launch(read_grid(grid), reinterpret_cast<void*>(stream), reinterpret_cast<void*>(scratch), values);
    return none();
  });
}

PyMethodDef methods[] = {
    {"launch", launch, METH_VARARGS, nullptr},
    {"scratch_needed", scratch_needed, METH_O, nullptr},
    {},
};
PyType_Slot slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(create)},
    {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
    {Py_tp_methods, methods},
    {},
};
PyType_Spec specification = {"torchext.bundle._shim.Launcher", sizeof(Instance), 0, Py_TPFLAGS_DEFAULT, slots};

}  // namespace

Object make_launcher_type() { return own(PyType_FromSpec(&specification)); }

}  // namespace torchext::python
