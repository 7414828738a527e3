// Ownership, the GIL and errors, for code on CPython's limited API.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <exception>
#include <memory>
#include <new>

#include "bytes.h"

namespace torchext::python {

// Thrown when a Python exception is already set.
struct Raised {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

inline Object own(PyObject* object) {
  if (!object) throw Raised{};
  return Object(object);
}

inline Bytes utf8(PyObject* string) {
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(string, &size);
  if (!data) throw Raised{};
  return {data, static_cast<size_t>(size)};
}

inline Object text(Bytes value, const char* errors = "replace") {
  return own(PyUnicode_DecodeUTF8(value.empty() ? "" : value.data(), value.size(), errors));
}

inline Object bytes(Bytes value) { return own(PyBytes_FromStringAndSize(value.data(), value.size())); }

template <typename Items, typename Convert>
Object tuple_of(const Items& items, Convert convert) {
  Object tuple = own(PyTuple_New(items.size()));
  for (size_t i = 0; i < items.size(); ++i) PyTuple_SetItem(tuple.get(), i, convert(items[i]).release());
  return tuple;
}

inline Object none() { return Object(Py_NewRef(Py_None)); }

// Runs `body` while other Python threads run. The GIL is taken back outside any destructor, because at
// shutdown that call ends a daemon thread by unwinding it.
template <typename Body>
void without_gil(Body body) {
  std::exception_ptr failure;
  PyThreadState* state = PyEval_SaveThread();
  try {
    body();
  } catch (...) {
    failure = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (failure) std::rethrow_exception(failure);
}

// Sets the exception of torchext.errors that stands for `error`.
void raise(const Error& error);

// Runs the body of a function that Python calls.
template <typename Body>
PyObject* guarded(Body body) {
  try {
    try {
      return body().release();
    } catch (const Error& error) {
      raise(error);
    }
  } catch (const Raised&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  }
  return nullptr;
}

Object make_launcher_type();

}  // namespace torchext::python
