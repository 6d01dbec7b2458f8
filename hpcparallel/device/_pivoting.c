/* Splits numbers at a pivot in one pass. NumPy splits only at an index, which takes it several passes. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <string.h>

/* Lomuto's partition. It always swaps, so that no branch depends on the data. */
#define SPLIT_AS(code, type) \
    case code: \
        if (values.itemsize == sizeof(type)) { \
            type *all = values.buf, bound; \
            memcpy(&bound, pivot.buf, sizeof bound); \
            count = 0; \
            for (Py_ssize_t at = 0, length = values.len / sizeof(type); at < length; at++) { \
                type value = all[at]; \
                all[at] = all[count]; \
                all[count] = value; \
                count += value < bound; \
            } \
        } \
        break;

/* split(values, pivot): move the values below the pivot to the front, and count them. Both are arrays of one
   type. For a type that is not listed here, return None. */
static PyObject *split(PyObject *module, PyObject *const *given, Py_ssize_t number) {
    if (number != 2) return PyErr_Format(PyExc_TypeError, "split takes 2 arguments, not %zd", number);
    Py_buffer values = {0}, pivot = {0};
    Py_ssize_t count = -1;
    int ready = !PyObject_GetBuffer(given[0], &values, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE | PyBUF_FORMAT) &&
                !PyObject_GetBuffer(given[1], &pivot, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT);
    if (ready && pivot.len == values.itemsize && !strcmp(values.format, pivot.format)) {
        Py_BEGIN_ALLOW_THREADS
        switch (values.format[0]) { /* Unaligned and swapped values have a prefix. */
            SPLIT_AS('d', double)
            SPLIT_AS('f', float)
            SPLIT_AS('l', long)
            SPLIT_AS('L', unsigned long)
            SPLIT_AS('i', int)
            SPLIT_AS('I', unsigned)
        }
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&values);
    PyBuffer_Release(&pivot);
    return !ready ? NULL : count < 0 ? Py_NewRef(Py_None) : PyLong_FromSsize_t(count);
}

static PyMethodDef functions[] = {{"split", (PyCFunction)(void (*)(void))split, METH_FASTCALL, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_pivoting", NULL, 0, functions};

PyMODINIT_FUNC PyInit__pivoting(void) { return PyModuleDef_Init(&definition); }
