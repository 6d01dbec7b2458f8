/* Counters in shared memory. Python has no atomic operations, so without this the ranks signal through MPI. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <sched.h>
#include <stdint.h>

#define SPINS 2000
#define ALIKE -1
#define UNALIKE -2

/* A rank can be at most one barrier ahead of a peer that reads its word, so two words are enough. */
typedef struct {
    int64_t number, words[2];
} Counter;

static Counter *counter_at(const Py_buffer *memory, int64_t offset) {
    char *address = (char *)memory->buf + offset;
    if (offset >= 0 && offset <= memory->len - (Py_ssize_t)sizeof(Counter) && (uintptr_t)address % 8 == 0)
        return (Counter *)address;
    PyErr_SetString(PyExc_ValueError, "a counter is unaligned, or lies outside its buffer");
    return NULL;
}

/* Because of the release store and the acquire loads, a peer that has seen a rank arrive also sees all that
   the rank wrote before. That holds on weakly ordered processors too. */
static Py_ssize_t await(const Py_buffer *memory, int64_t own, const int64_t *peers, Py_ssize_t count,
                        int64_t number, int64_t word) {
    Counter *mine = counter_at(memory, own);
    if (!mine) return 0;
    if (__atomic_load_n(&mine->number, __ATOMIC_RELAXED) != number) {
        __atomic_store_n(&mine->words[number & 1], word, __ATOMIC_RELAXED);
        __atomic_store_n(&mine->number, number, __ATOMIC_RELEASE);
    }
    Py_ssize_t outcome = ALIKE, spins = SPINS;
    for (Py_ssize_t at = 0; at < count; at++) {
        Counter *theirs = counter_at(memory, peers[at]);
        if (!theirs) return 0;
        while (__atomic_load_n(&theirs->number, __ATOMIC_ACQUIRE) < number)
            if (!spins--) return sched_yield(), at; /* the peer may need this core */
        if (__atomic_load_n(&theirs->words[number & 1], __ATOMIC_RELAXED) != word) outcome = UNALIKE;
    }
    return outcome;
}

/* meet(memory, own, peers, number, word): set the counter at offset `own` to `number`, and look at those at the
   offsets `peers`. Returns the position of one that is behind, or else whether all ranks gave this word. */
static PyObject *meet(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != 5) return PyErr_Format(PyExc_TypeError, "meet takes 5 arguments, not %zd", count);
    int64_t own = PyLong_AsLongLong(given[1]), number = PyLong_AsLongLong(given[3]);
    int64_t word = PyLong_AsLongLong(given[4]);
    char *peers;
    Py_ssize_t length;
    Py_buffer memory;
    if (PyErr_Occurred() || PyBytes_AsStringAndSize(given[2], &peers, &length) ||
        PyObject_GetBuffer(given[0], &memory, PyBUF_WRITABLE))
        return NULL;
    Py_ssize_t outcome = await(&memory, own, (const int64_t *)peers, length / sizeof(int64_t), number, word);
    PyBuffer_Release(&memory);
    return PyErr_Occurred() ? NULL : PyLong_FromSsize_t(outcome);
}

static PyMethodDef functions[] = {{"meet", (PyCFunction)(void (*)(void))meet, METH_FASTCALL, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_counters", NULL, 0, functions};

PyMODINIT_FUNC PyInit__counters(void) { return PyModuleDef_Init(&definition); }
