/* Strided copies between host buffers. host.py does the same with NumPy where this isn't built. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <string.h>
#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

#define MAX_DIMS 64
#define LINE 64
#define PAGE 4096
#define MIN_STREAMED_RUN 512
#define MIN_BYTES_FETCHED (256 << 10)
#define MIN_BYTES_WITHOUT_GIL (64 << 10)

/* `count` runs of `width` bytes, `to_step` and `from_step` bytes apart. */
typedef struct {
    Py_ssize_t count, width, to_step, from_step;
} Row;

#define EACH_RUN(statement) \
    for (Py_ssize_t left = row.count; left--; to += row.to_step, from += row.from_step) statement

/* The processor prefetches long runs and dense short ones by itself, but not runs of a few cache lines with
   gaps between them. */
static inline void fetch_ahead(const char *from, Row row) {
    if (row.width >= PAGE || row.from_step == row.width) return;
    uintptr_t later = (uintptr_t)from + (PAGE / row.width + 1) * row.from_step;
    for (Py_ssize_t at = 0; at < row.width + LINE - 1; at += LINE) __builtin_prefetch((void *)(later + at), 0, 2);
}

/* With a constant size, memcpy compiles to a move or two, and not to a call. `first` runs before each
   copy. */
#define FIXED(width, first) case width: EACH_RUN((first, memcpy(to, from, width))); return
#define FROM_BOTH_ENDS(size, first) \
    EACH_RUN((first, memcpy(to, from, size), memcpy(to + row.width - size, from + row.width - size, size)))
#define COPY_IF_SHORT(first) \
    switch (row.width) { \
        FIXED(1, first); FIXED(2, first); FIXED(4, first); FIXED(8, first); \
        FIXED(16, first); FIXED(32, first); FIXED(64, first); \
    } \
    if (row.width < 4) FROM_BOTH_ENDS(2, first); \
    else if (row.width < 8) FROM_BOTH_ENDS(4, first); \
    else if (row.width < 16) FROM_BOTH_ENDS(8, first); \
    else if (row.width < 32) FROM_BOTH_ENDS(16, first); \
    else if (row.width < 64) FROM_BOTH_ENDS(32, first)

static void copy_row(char *to, const char *from, Row row) {
    COPY_IF_SHORT((void)0);
    else EACH_RUN((fetch_ahead(from, row), memcpy(to, from, row.width)));
}

#ifdef __x86_64__
/* A non-temporal store needn't first fetch its cache line from memory or from another core. */
static inline void stream(char *to, const char *from, Py_ssize_t length) {
    for (Py_ssize_t at = 0; at < length; at += 16)
        _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
}

__attribute__((target("avx512f"))) static void stream_wide(char *to, const char *from, Py_ssize_t length) {
    for (Py_ssize_t at = 0; at < length; at += LINE)
        _mm512_stream_si512((void *)(to + at), _mm512_loadu_si512(from + at));
}

/* A non-temporal store to part of a cache line is slow, unless the rest of the line follows at once. */
static void stream_run(char *to, const char *from, Py_ssize_t length, int ends_are_joined) {
    Py_ssize_t head = Py_MIN((Py_ssize_t)(-(uintptr_t)to % LINE), length), body = (length - head) / LINE * LINE;
    if (ends_are_joined) stream(to, from, head);
    else memcpy(to, from, head);
    to += head, from += head, length -= head + body;
    if (__builtin_cpu_supports("avx512f")) stream_wide(to, from, body);
    else stream(to, from, body);
    if (ends_are_joined) stream(to + body, from + body, length);
    else memcpy(to + body, from + body, length);
}

/* Copy long runs that lie end to end in the target. A cache line in which two runs meet is first put together
   in a buffer. */
static void stream_across_seams(char *to, const char *from, Row row) {
    Py_ssize_t head = -(uintptr_t)to % LINE;
    memcpy(to, from, head);
    EACH_RUN({
        Py_ssize_t tail = (row.width - head) % LINE;
        Py_ssize_t end = row.width - tail;
        char seam[2 * LINE];
        fetch_ahead(from, row);
        memcpy(seam, from + row.width - LINE, LINE);
        if (left) memcpy(seam + LINE, from + row.from_step, LINE);
        stream_run(to + head, from + head, end - head, 1);
        if (left) stream(to + end, seam + LINE - tail, LINE);
        else memcpy(to + end, from + end, tail);
        head = LINE - tail;
    });
}

/* On Skylake and Cascade Lake servers, one core's non-temporal stores are slow. Prefetching the source and
   the target is faster there. */
static int streams_slowly;

static void check_processor(void) {
    unsigned version, unused;
    streams_slowly = __get_cpuid(1, &version, &unused, &unused, &unused) && (version & 0xFFF0FF0) == 0x50650;
}

static void fetching_row(char *to, const char *from, Row row) {
    Py_ssize_t ahead = PAGE / 2, runs = ahead / row.width + 1;
    Py_ssize_t to_ahead = runs * row.to_step, from_ahead = runs * row.from_step;
#define FETCH(at) (__builtin_prefetch(to + (at) + to_ahead, 1), __builtin_prefetch(from + (at) + from_ahead))
    COPY_IF_SHORT(FETCH(0));
    else EACH_RUN({
        for (Py_ssize_t at = 0; at + LINE <= row.width; at += LINE) {
            if (row.width > ahead) { /* prefetch in this run, or at the start of the next */
                int is_near_end = at + ahead >= row.width;
                to_ahead = ahead + is_near_end * (row.to_step - row.width);
                from_ahead = ahead + is_near_end * (row.from_step - row.width);
            }
            FETCH(at);
            memcpy(to + at, from + at, LINE);
        }
        memcpy(to + row.width - LINE, from + row.width - LINE, LINE);
    });
}

static void stream_row(char *to, const char *from, Row row) {
    int has_no_gaps = row.to_step == row.width && row.count * row.width >= MIN_STREAMED_RUN;
    int is_aligned = (uintptr_t)to % 16 == 0;
    if (streams_slowly) {
        fetching_row(to, from, row);
    } else if (has_no_gaps && is_aligned && row.width == 16) {
        EACH_RUN(stream(to, from, 16));
    } else if (row.width >= MIN_STREAMED_RUN) {
        int ends_are_joined = has_no_gaps && is_aligned && row.width % 16 == 0;
        if (has_no_gaps && !ends_are_joined) stream_across_seams(to, from, row);
        else EACH_RUN((fetch_ahead(from, row), stream_run(to, from, row.width, ends_are_joined)));
    } else if (has_no_gaps) { /* short runs are first joined into a long one */
        char joined[16 * MIN_STREAMED_RUN];
        Row some = row;
        some.count = sizeof joined / row.width / 16 * 16;
        for (Py_ssize_t done = 0; done < row.count; done += some.count) {
            some.count = Py_MIN(some.count, row.count - done);
            Py_ssize_t length = some.count * row.width;
            copy_row(joined, from + done * row.from_step, some);
            stream_run(to + done * row.width, joined, length, is_aligned && length % 16 == 0);
        }
    } else {
        copy_row(to, from, row);
    }
}
#else
#define stream_row copy_row
#define _mm_sfence()
#define check_processor()
#define streams_slowly 0
#endif

typedef struct {
    Py_ssize_t dims, width, shape[MAX_DIMS], to_strides[MAX_DIMS], from_strides[MAX_DIMS];
    int streams;
} Copy;

static void copy_from_dim(const Copy *copy, Py_ssize_t dim, char *to, const char *from) {
    Row row = {1, copy->width, 0, 0};
    if (dim < copy->dims)
        row = (Row){copy->shape[dim], copy->width, copy->to_strides[dim], copy->from_strides[dim]};
    if (dim + 1 < copy->dims) EACH_RUN(copy_from_dim(copy, dim + 1, to, from));
    else if (copy->streams) stream_row(to, from, row);
    else copy_row(to, from, row);
}

static int read_numbers(PyObject *tuple, Py_ssize_t count, Py_ssize_t *numbers) {
    if (count > MAX_DIMS || !PyTuple_Check(tuple) || PyTuple_Size(tuple) != count) {
        PyErr_SetString(PyExc_ValueError, "shape and strides must be tuples of one length, at most 64");
        return 0;
    }
    for (Py_ssize_t at = 0; at < count; at++)
        if ((numbers[at] = PyLong_AsSsize_t(PyTuple_GetItem(tuple, at))) == -1 && PyErr_Occurred()) return 0;
    return 1;
}

/* Read the strides. None means that the runs lie end to end. */
static int read_strides(PyObject *given, const Copy *copy, Py_ssize_t *strides) {
    if (given != Py_None) return read_numbers(given, copy->dims, strides);
    Py_ssize_t step = copy->width;
    for (Py_ssize_t dim = copy->dims; dim--; step *= copy->shape[dim]) strides[dim] = step;
    return 1;
}

static int fits(const Copy *copy, const Py_buffer *buffer, Py_ssize_t offset, const Py_ssize_t *strides) {
    __int128 low = offset, high = (__int128)offset + copy->width;
    for (Py_ssize_t dim = 0; dim < copy->dims && low >= 0 && high <= buffer->len; dim++)
        *(strides[dim] < 0 ? &low : &high) += (__int128)(copy->shape[dim] - 1) * strides[dim];
    if (low >= 0 && high <= buffer->len) return 1;
    PyErr_SetString(PyExc_ValueError, "a copy reaches outside its buffer");
    return 0;
}

static PyObject *copy_runs(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != 9) return PyErr_Format(PyExc_TypeError, "copy_runs takes 9 arguments, not %zd", count);
    Copy copy;
    Py_ssize_t to_offset = PyLong_AsSsize_t(given[1]), from_offset = PyLong_AsSsize_t(given[4]);
    copy.dims = PyTuple_Size(given[6]);
    copy.width = PyLong_AsSsize_t(given[7]);
    copy.streams = given[8] == Py_True;
    if (PyErr_Occurred() || !read_numbers(given[6], copy.dims, copy.shape)) return NULL;
    Py_ssize_t nbytes = copy.width;
    for (Py_ssize_t dim = 0; dim < copy.dims; dim++)
        if (copy.shape[dim] < 0 || __builtin_mul_overflow(nbytes, copy.shape[dim], &nbytes) || nbytes < 0)
            return PyErr_Format(PyExc_ValueError, "no copy has the shape %R", given[6]);
    if (nbytes <= 0) return PyLong_FromLong(0);
    if (!read_strides(given[2], &copy, copy.to_strides) || !read_strides(given[5], &copy, copy.from_strides))
        return NULL;

    Py_buffer to = {0}, from = {0};
    int ready = !PyObject_GetBuffer(given[0], &to, PyBUF_ANY_CONTIGUOUS | PyBUF_WRITABLE) &&
                !PyObject_GetBuffer(given[3], &from, PyBUF_ANY_CONTIGUOUS) &&
                fits(&copy, &to, to_offset, copy.to_strides) && fits(&copy, &from, from_offset, copy.from_strides);
    if (ready) {
        copy.streams |= streams_slowly && nbytes >= MIN_BYTES_FETCHED;
        PyThreadState *thread = nbytes >= MIN_BYTES_WITHOUT_GIL ? PyEval_SaveThread() : NULL;
        copy_from_dim(&copy, 0, (char *)to.buf + to_offset, (const char *)from.buf + from_offset);
        if (copy.streams) _mm_sfence();
        if (thread) PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&to);
    PyBuffer_Release(&from);
    return ready ? PyLong_FromSsize_t(nbytes) : NULL;
}

/* Read one row of a table: dims, width, the target's offset, the source's offset, the shape, and the two
   lists of strides. Return the row's length, or 0 if it is malformed. */
static Py_ssize_t read_row(const Py_ssize_t *row, Py_ssize_t left, Copy *copy) {
    if (left < 4 || row[0] < 0 || row[0] > MAX_DIMS || left < 4 + 3 * row[0] || row[1] < 1) return 0;
    copy->dims = row[0], copy->width = row[1];
    for (Py_ssize_t dim = 0; dim < copy->dims; dim++) {
        if ((copy->shape[dim] = row[4 + dim]) < 1) return 0;
        copy->to_strides[dim] = row[4 + copy->dims + dim];
        copy->from_strides[dim] = row[4 + 2 * copy->dims + dim];
    }
    return 4 + 3 * copy->dims;
}

/* copy_table(target, target_origin, source, source_origin, table, past_cache): one copy for each row. */
static PyObject *copy_table(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != 6) return PyErr_Format(PyExc_TypeError, "copy_table takes 6 arguments, not %zd", count);
    Py_ssize_t to_origin = PyLong_AsSsize_t(given[1]), from_origin = PyLong_AsSsize_t(given[3]), length;
    char *bytes;
    if (PyErr_Occurred() || PyBytes_AsStringAndSize(given[4], &bytes, &length)) return NULL;
    const Py_ssize_t *first = (const Py_ssize_t *)bytes, *end = first + length / sizeof *first;
    Copy copy;
    copy.streams = given[5] == Py_True;

    Py_buffer to = {0}, from = {0};
    int ready = !PyObject_GetBuffer(given[0], &to, PyBUF_ANY_CONTIGUOUS | PyBUF_WRITABLE) &&
                !PyObject_GetBuffer(given[2], &from, PyBUF_ANY_CONTIGUOUS);
    double nbytes = 0;
    for (const Py_ssize_t *row = first; ready && row < end; row += length) {
        if (!(length = read_row(row, end - row, &copy))) PyErr_SetString(PyExc_ValueError, "a table is malformed");
        ready = length && fits(&copy, &to, to_origin + row[2], copy.to_strides) &&
                fits(&copy, &from, from_origin + row[3], copy.from_strides);
        double size = ready ? copy.width : 0;
        for (Py_ssize_t dim = 0; ready && dim < copy.dims; dim++) size *= copy.shape[dim];
        nbytes += size;
    }
    if (ready) {
        copy.streams |= streams_slowly && nbytes >= MIN_BYTES_FETCHED;
        PyThreadState *thread = nbytes >= MIN_BYTES_WITHOUT_GIL ? PyEval_SaveThread() : NULL;
        for (const Py_ssize_t *row = first; row < end; row += length) {
            length = read_row(row, end - row, &copy);
            copy_from_dim(&copy, 0, (char *)to.buf + to_origin + row[2], (const char *)from.buf + from_origin + row[3]);
        }
        if (copy.streams) _mm_sfence();
        if (thread) PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&to);
    PyBuffer_Release(&from);
    return ready ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {
    {"copy_runs", (PyCFunction)(void (*)(void))copy_runs, METH_FASTCALL, NULL},
    {"copy_table", (PyCFunction)(void (*)(void))copy_table, METH_FASTCALL, NULL},
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_strided", NULL, 0, functions};

PyMODINIT_FUNC PyInit__strided(void) {
    check_processor();
    return PyModuleDef_Init(&definition);
}
