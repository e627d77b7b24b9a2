/* GCU's fused forward and backward passes over dense fp32 and bf16 arrays.
 *
 * Plain loops that the compiler vectorises, built once for each instruction set. The module uses
 * Python's limited API and nothing of torch: cpu_kernel.py hands it addresses that it has checked. */

#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define PREFETCH(address) __builtin_prefetch((const void *)(address))
#else
#define INLINE static inline
#define PREFETCH(address)
#endif

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define BASELINE_HAS_FMA 1
#else
#define BASELINE_HAS_FMA 0
#endif

#define BLOCK 128           /* elements between two looks for far inputs */
#define AHEAD 2048          /* bytes to prefetch; the hardware's own prefetcher stops at each page */
#define FAR 8192.0f         /* beyond this the range reduction loses digits, and libm takes over */
#define PARALLEL_FROM 32768 /* elements; torch's own grain size */

typedef struct Job Job;
typedef void Span(const Job *job, Py_ssize_t begin, Py_ssize_t end);
struct Job {
    Span *span;
    const void *x, *grad; /* grad is NULL in the forward pass */
    void *out;
    Py_ssize_t count;
    int bf16;
};

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float load(const void *array, Py_ssize_t i, int bf16) {
    return bf16 ? float_of((uint32_t)((const uint16_t *)array)[i] << 16) : ((const float *)array)[i];
}

INLINE void store(void *array, Py_ssize_t i, float value, int bf16) {
    /* Round to nearest even. A NaN survives: those that arise here have no bits in their low half. */
    uint32_t bits = bits_of(value);
    if (bf16)
        ((uint16_t *)array)[i] = (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    else
        ((float *)array)[i] = value;
}

/* As integers, magnitudes compare like floats, with NaN above them all. */
INLINE int32_t magnitude(float value) { return (int32_t)(bits_of(value) & 0x7fffffff); }

/* x·cos x, or its slope cos x − x·sin x, for |x| ≤ FAR. */
INLINE float near_result(float x, int slope, int fused) {
#define MAD(a, b, c) (fused ? fmaf(a, b, c) : (a) * (b) + (c))
#define SERIES(a, b, c, d) MAD(MAD(MAD(MAD(d, r2, c), r2, b), r2, a), r2, 1.0f)
    /* x = kπ + r with |r| ≤ π/2. Adding 1.5·2²³ rounds to an integer, and leaves k's parity in the last bit. */
    float shifted = MAD(x, 0.318309886f, 12582912.0f), k = shifted - 12582912.0f;
    /* π comes in pieces, so that the products with k lose nothing. */
    float r = fused ? fmaf(k, 8.74227801e-8f, fmaf(k, -3.14159274f, x))
                    : x - k * 3.140625f - k * 9.67502594e-4f - k * 1.50995799e-7f;
    /* Minimax polynomials, within 6e-8 of the cosine and 5e-9 of the sine. */
    float r2 = r * r;
    float cosine = SERIES(-0.499999315f, 4.16639671e-2f, -1.38557598e-3f, 2.31903414e-5f);
    float sine = SERIES(-0.166666567f, 8.33301526e-3f, -1.98064386e-4f, 2.59966259e-6f) * r;
    float result = slope ? MAD(-x, sine, cosine) : x * cosine;
    return float_of(bits_of(result) ^ bits_of(shifted) << 31);
}

static void redo_far_inputs(const Job *job, Py_ssize_t begin, Py_ssize_t end) {
    for (Py_ssize_t i = begin; i < end; i++) {
        float x = load(job->x, i, job->bf16);
        if (magnitude(x) > magnitude(FAR)) {
            float result = job->grad ? load(job->grad, i, job->bf16) * (cosf(x) - x * sinf(x)) : x * cosf(x);
            store(job->out, i, result, job->bf16);
        }
    }
}

/* Returns whether there were far inputs. */
INLINE int near_block(const void *__restrict x, const void *__restrict grad, void *__restrict out,
                      Py_ssize_t begin, Py_ssize_t count, int backward, int bf16, int fused) {
    int32_t largest = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        float input = load(x, begin + i, bf16), result = near_result(input, backward, fused);
        store(out, begin + i, backward ? load(grad, begin + i, bf16) * result : result, bf16);
        largest = magnitude(input) > largest ? magnitude(input) : largest;
    }
    return largest > magnitude(FAR);
}

INLINE void blocks(const Job *job, Py_ssize_t begin, Py_ssize_t end, int backward, int bf16, int fused) {
    const Py_ssize_t size = bf16 ? 2 : 4;
    for (; begin + BLOCK <= end; begin += BLOCK) {
        for (Py_ssize_t line = 0; line < BLOCK * size; line += 64) {
            Py_ssize_t offset = begin * size + AHEAD + line;
            PREFETCH((uintptr_t)job->x + offset);
            PREFETCH((uintptr_t)job->out + offset);
            if (backward)
                PREFETCH((uintptr_t)job->grad + offset);
        }
        if (near_block(job->x, job->grad, job->out, begin, BLOCK, backward, bf16, fused))
            redo_far_inputs(job, begin, begin + BLOCK);
    }
    if (near_block(job->x, job->grad, job->out, begin, end - begin, backward, bf16, fused))
        redo_far_inputs(job, begin, end);
}

/* Constant flags give each of the four cases a loop of its own, without branches. */
#define DEFINE_SPAN(name, attributes, fused)                                                             \
    attributes static void name(const Job *job, Py_ssize_t begin, Py_ssize_t end) {                      \
        if (job->grad)                                                                                   \
            job->bf16 ? blocks(job, begin, end, 1, 1, fused) : blocks(job, begin, end, 1, 0, fused);     \
        else                                                                                             \
            job->bf16 ? blocks(job, begin, end, 0, 1, fused) : blocks(job, begin, end, 0, 0, fused);     \
    }

DEFINE_SPAN(baseline, , BASELINE_HAS_FMA)
#if defined(__GNUC__) && defined(__x86_64__)
#define HAS_X86_SPANS
DEFINE_SPAN(avx2, __attribute__((target("avx2,fma"))), 1)
DEFINE_SPAN(avx512, __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))), 1)
#endif

static Span *find_span(const char *name) {
#ifdef HAS_X86_SPANS
    if (!strcmp(name, "AVX512") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        return avx512;
    if (!strcmp(name, "AVX2") && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return avx2;
#endif
    return strcmp(name, "baseline") ? NULL : baseline;
}

/* The OpenMP runtime that torch has loaded. A pool of our own would compete with its spinning threads. */
static void (*omp_parallel)(void (*body)(void *), void *argument, unsigned threads, unsigned flags);
static int (*omp_thread)(void), (*omp_threads)(void);

/* Split as torch does, so that each thread finds its part in its own cache. */
static void run_share(void *argument) {
    const Job *job = argument;
    Py_ssize_t share = (job->count / omp_threads() + BLOCK) / BLOCK * BLOCK, begin = share * omp_thread();
    job->span(job, begin, begin + share < job->count ? begin + share : job->count);
}

static PyObject *run(PyObject *self, PyObject *args) {
    const char *name;
    unsigned long long x, grad, out;
    int threads;
    Job job;
    if (!PyArg_ParseTuple(args, "sKKKnpi", &name, &x, &grad, &out, &job.count, &job.bf16, &threads))
        return NULL;
    if (!(job.span = find_span(name)))
        return PyErr_Format(PyExc_ValueError, "this CPU has no instruction set %s", name);
    job.x = (void *)(uintptr_t)x, job.grad = (void *)(uintptr_t)grad, job.out = (void *)(uintptr_t)out;
    Py_BEGIN_ALLOW_THREADS
    if (omp_parallel && threads > 1 && job.count >= PARALLEL_FROM)
        omp_parallel(run_share, &job, (unsigned)threads, 0);
    else
        job.span(&job, 0, job.count);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *supports(PyObject *self, PyObject *args) {
    const char *name;
    return PyArg_ParseTuple(args, "s", &name) ? PyBool_FromLong(find_span(name) != NULL) : NULL;
}

static PyObject *use_openmp(PyObject *self, PyObject *args) {
    unsigned long long parallel, thread, threads;
    if (!PyArg_ParseTuple(args, "KKK", &parallel, &thread, &threads))
        return NULL;
    omp_thread = (int (*)(void))(uintptr_t)thread;
    omp_threads = (int (*)(void))(uintptr_t)threads;
    omp_parallel = (void (*)(void (*)(void *), void *, unsigned, unsigned))(uintptr_t)parallel;
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"run", run, METH_VARARGS, "run(instruction_set, x, grad or 0, out, count, is_bf16, threads)"},
    {"supports", supports, METH_VARARGS, "supports(instruction_set)"},
    {"use_openmp", use_openmp, METH_VARARGS, "use_openmp(GOMP_parallel, omp_get_thread_num, omp_get_num_threads)"},
    {NULL},
};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_cpu_kernel", NULL, -1, methods};

PyMODINIT_FUNC PyInit__cpu_kernel(void) { return PyModule_Create(&module); }
