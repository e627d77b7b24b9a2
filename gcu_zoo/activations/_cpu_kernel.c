/* The fused CPU kernel: out = grad·f(x) over dense arrays, where f is a curve of curves.py.
 *
 * Plain loops that the compiler vectorises, built once for each instruction set. _curve_loops.h serves every curve
 * in fp32 and fp64. _gcu_loops.h is tuned for the two that a classifier needs: GCU and its slope, matched or not.
 * The module uses Python's limited API and nothing of torch: cpu_kernel.py hands it addresses that it has checked. */

#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define PREFETCH(address) __builtin_prefetch((const void *)(address))
#define RARELY(condition) __builtin_expect(condition, 0)
#else
#define INLINE static inline
#define PREFETCH(address)
#define RARELY(condition) (condition)
#endif

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define BASELINE_HAS_FMA 1
#else
#define BASELINE_HAS_FMA 0
#endif

#define FAR 8192.0f         /* Beyond this the range reduction loses digits, and libm takes over. */
#define PARALLEL_FROM 32768 /* This many elements are torch's own grain size. */
#define BLOCK 256           /* Threads split the work at multiples of this many elements. */

enum { FP32, BF16, FP64 };                                   /* as in cpu_kernel.py */
enum { WAVE, RIPPLE, POLYNOMIAL, SINC, GCU, MULTIPLY_ADDS }; /* The first four are the kinds of curves.py. */

typedef struct Job Job;
typedef void Span(const Job *job, Py_ssize_t begin, Py_ssize_t end);
struct Job {
    Span *span;
    const char *x, *grad; /* Where grad is NULL, it counts as 1. */
    char *out;
    Py_ssize_t count;
    int type, kind;           /* The kind GCU is GCU itself without grad, and its slope with it. */
    const double *numbers;    /* The curve's coefficients. */
    const float *constants;   /* The rows a, b, c and d of c·GCU(a·x + b) + d, or NULL for plain GCU. */
    Py_ssize_t channels, run; /* Element i belongs to channel i / run % channels. */
    float *table;             /* For short runs: see make_table. */
    Py_ssize_t period;
    int turns; /* The benchmark repeats a small job, to time the loops on data that stays in cache. */
};

#include "_gcu_loops.h"
#define DOUBLE 0
#include "_curve_loops.h"
#undef DOUBLE
#define DOUBLE 1
#include "_curve_loops.h"

/* For the benchmark: `count` multiply-adds that wait for neither memory nor each other. No kernel can beat them. */
INLINE void multiply_adds(Py_ssize_t count, int words, int fused) {
    enum { CHAINS = 12 };
    float sums[CHAINS * WORDS];
    volatile float kept = 0.5f; /* The compiler can't know it, and so can't drop the work. */
    const float half = kept;
    for (int i = 0; i < CHAINS * words; i++)
        sums[i] = half * i;
    for (; count > 0; count -= CHAINS * words)
        for (int i = 0; i < CHAINS * words; i++)
            sums[i] = fused ? fmaf(sums[i], half, half) : sums[i] * half + half;
    for (int i = 0; i < CHAINS * words; i++)
        kept = sums[i];
}

/* `words` floats fill a vector. */
#define DEFINE_SPAN(name, attributes, words, fused)                                                      \
    attributes static void name(const Job *job, Py_ssize_t begin, Py_ssize_t end) {                      \
        if (job->kind == GCU)                                                                            \
            gcu_span(job, begin, end, words, fused);                                                     \
        else if (job->kind == MULTIPLY_ADDS)                                                             \
            multiply_adds(end - begin, words, fused);                                                    \
        else if (job->type == FP64)                                                                      \
            curve_span_double(job, begin, end, fused);                                                   \
        else                                                                                             \
            curve_span_float(job, begin, end, fused);                                                    \
    }

DEFINE_SPAN(baseline, , 4, BASELINE_HAS_FMA)
#if defined(__GNUC__) && defined(__x86_64__)
#define HAS_X86_SPANS
DEFINE_SPAN(avx2, __attribute__((target("avx2,fma"))), 8, 1)
DEFINE_SPAN(avx512, __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))), 16, 1)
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

static void run_turns(const Job *job, Py_ssize_t begin, Py_ssize_t end) {
    for (int turn = 0; turn < job->turns; turn++)
        job->span(job, begin, end);
}

/* Split as torch does, so that each thread finds its part in its own cache. */
static void run_share(void *argument) {
    const Job *job = argument;
    Py_ssize_t share = (job->count / omp_threads() + BLOCK) / BLOCK * BLOCK, begin = share * omp_thread();
    run_turns(job, begin, begin + share < job->count ? begin + share : job->count);
}

static PyObject *run(PyObject *self, PyObject *args) {
    const char *name;
    unsigned long long x, grad, out, numbers, constants;
    int threads;
    void *table_memory = NULL;
    Job job = {0};
    if (!PyArg_ParseTuple(args, "sKKKniiiKKnni", &name, &x, &grad, &out, &job.count, &job.type, &threads, &job.kind,
                          &numbers, &constants, &job.channels, &job.run, &job.turns))
        return NULL;
    if (!(job.span = find_span(name)))
        return PyErr_Format(PyExc_ValueError, "this CPU has no instruction set %s", name);
    job.x = (void *)(uintptr_t)x, job.grad = (void *)(uintptr_t)grad, job.out = (void *)(uintptr_t)out;
    job.numbers = (void *)(uintptr_t)numbers, job.constants = (void *)(uintptr_t)constants;
    if (constants && job.run < LONG_RUN && !(table_memory = make_table(&job)))
        return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    if (omp_parallel && threads > 1 && job.count >= PARALLEL_FROM)
        omp_parallel(run_share, &job, (unsigned)threads, 0);
    else
        run_turns(&job, 0, job.count);
    Py_END_ALLOW_THREADS
    free(table_memory);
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
    {"run", run, METH_VARARGS,
     "run(instruction_set, x, grad or 0, out, count, type, threads, kind, numbers, constants or 0, channels, run,"
     " turns)"},
    {"supports", supports, METH_VARARGS, "supports(instruction_set)"},
    {"use_openmp", use_openmp, METH_VARARGS, "use_openmp(GOMP_parallel, omp_get_thread_num, omp_get_num_threads)"},
    {NULL},
};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_cpu_kernel", NULL, -1, methods};

PyMODINIT_FUNC PyInit__cpu_kernel(void) { return PyModule_Create(&module); }
