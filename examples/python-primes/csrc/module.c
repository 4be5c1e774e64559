#include <Python.h>

const char* count_primes(int limit, unsigned* count);

static PyObject* count_below(PyObject* self, PyObject* arguments) {
  int limit;
  unsigned count;
  const char* error;
  if (!PyArg_ParseTuple(arguments, "i", &limit)) return NULL;
  Py_BEGIN_ALLOW_THREADS
  error = count_primes(limit, &count);
  Py_END_ALLOW_THREADS
  return error ? PyErr_Format(PyExc_RuntimeError, "%s", error) : PyLong_FromUnsignedLong(count);
}

static PyMethodDef methods[] = {{"count_below", count_below, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_primes", NULL, 0, methods};

PyMODINIT_FUNC PyInit__primes(void) { return PyModuleDef_Init(&definition); }
