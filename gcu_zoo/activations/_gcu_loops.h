/* GCU, and grad times its slope, in fp32 and bf16, plain or matched. These must keep up with ReLU. */

#define WORDS 16           /* The widest vector holds this many 32-bit words. */
#define GROUP (4 * WORDS)  /* This many elements are computed together. */
#define STRETCH 1024       /* This many elements lie between two looks for far inputs. */
#define AHEAD 2048         /* Prefetch this many bytes ahead, as the hardware's prefetcher stops at each page. */
#define LONG_RUN 32        /* From this many elements of a channel in a row, groups end where runs do. */
#define PI 3.14159265358979324

enum { A, B, C, D }; /* the rows of the constants */

/* Each combination gets a loop of its own, without branches, because the compiler sees these as constants. */
typedef struct {
    int fused, bf16, backward;
    enum { PLAIN, BY_RUN, BY_TABLE } matched;
} Case;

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

/* As integers, magnitudes compare like floats, with NaN above them all. */
INLINE int32_t magnitude(float value) { return (int32_t)(bits_of(value) & 0x7fffffff); }
INLINE int32_t larger(int32_t one, int32_t other) { return one > other ? one : other; }

/* To nearest, with ties away from zero. A NaN survives: those that arise here have no bits in their low half. */
INLINE uint32_t rounded_to_bf16(float value) { return (bits_of(value) + 0x8000) & 0xffff0000; }

/* A group is four lanes j of elements i, and each statement is done for all four before the next. One polynomial
 * alone would leave the processor waiting for each of its steps. As a loop, EACH would keep GCC from vectorising. */
#define EACH(statement)                                                                                  \
    do {                                                                                                 \
        { const int j = 0; statement; }                                                                  \
        { const int j = 1; statement; }                                                                  \
        { const int j = 2; statement; }                                                                  \
        { const int j = 3; statement; }                                                                  \
    } while (0)

/* A word holds one fp32 element, or two in bf16. Those two go to different lanes, which needs no shuffle. */
#define LOW_HALF PY_BIG_ENDIAN
#define WORD_OF(j) (((j) >> is.bf16) * WORDS + i)

INLINE float load(const char *group, int i, int j, Case is) {
    uint32_t word;
    memcpy(&word, group + 4 * WORD_OF(j), sizeof word);
    return float_of(!is.bf16 ? word : j % 2 == LOW_HALF ? word << 16 : word & 0xffff0000);
}

INLINE void store(const float lanes[4], char *group, int i, int j, Case is) {
    uint32_t word = is.bf16 ? rounded_to_bf16(lanes[j / 2 * 2 + LOW_HALF]) >> 16 |
                                  rounded_to_bf16(lanes[j / 2 * 2 + !LOW_HALF])
                            : bits_of(lanes[j]);
    if (!is.bf16 || j % 2)
        memcpy(group + 4 * WORD_OF(j), &word, sizeof word);
}

#define MAD(a, b, c) (is.fused ? fmaf(a, b, c) : (a) * (b) + (c))
#define HORNER(sum, coefficient) EACH(sum[j] = MAD(sum[j], r2[j], (float)(coefficient)))
#define ROUNDER 12582912.0f /* Adding 1.5·2²³ rounds to an integer, and leaves its parity in the last bit. */

/* The results are right for |z| ≤ FAR. `largest` keeps the largest magnitudes of z, to show whether all were. */
INLINE void compute_group(const char *__restrict x, const char *__restrict grad, char *__restrict out,
                          const float *__restrict constants, Py_ssize_t width, int32_t *__restrict largest, Case is) {
#define CONSTANT(row) constants[is.matched == BY_TABLE ? (4 * (j & is.bf16) + row) * width + WORD_OF(j) : row]
#pragma GCC unroll 1
    for (int i = 0; i < WORDS; i++) {
        float z[4], shifted[4], k[4], r[4], r2[4], cosine[4], sine[4], factor[4], result[4];
        EACH(z[j] = load(x, i, j, is));
        /* z = kπ + r with |r| ≤ π/2. A matched z is already divided by π: see constant_of. */
        if (is.matched)
            EACH(z[j] = MAD(CONSTANT(A), z[j], CONSTANT(B)));
        EACH(shifted[j] = is.matched ? z[j] + ROUNDER : MAD(z[j], (float)(1 / PI), ROUNDER));
        EACH(largest[i] = larger(largest[i], magnitude(z[j])));
        EACH(k[j] = shifted[j] - ROUNDER);
        if (is.matched)
            EACH(r[j] = z[j] - k[j]);
        else if (is.bf16)
            EACH(r[j] = MAD(k[j], (float)-PI, z[j]));
        else if (is.fused) { /* π comes in pieces, so that the products with k lose nothing. */
            EACH(r[j] = fmaf(k[j], -3.14159274f, z[j]));
            EACH(r[j] = fmaf(k[j], 8.74227801e-8f, r[j]));
        } else
            EACH(r[j] = z[j] - k[j] * 3.140625f - k[j] * 9.67502594e-4f - k[j] * 1.50995799e-7f);
        EACH(r2[j] = r[j] * r[j]);
        if (is.backward)
            EACH(r[j] *= z[j]);
        /* An odd k turns the sign of the cosine and of the sine. */
        EACH(factor[j] = is.backward ? load(grad, i, j, is) : z[j]);
        EACH(factor[j] = float_of(bits_of(factor[j]) ^ bits_of(shifted[j]) << 31));
        if (is.matched)
            EACH(factor[j] *= CONSTANT(C));

        /* Minimax polynomials in r² for cos r and for sin(r)/r. Those for bf16 are within 4e-5 and 1.1e-4, relative.
         * The others are within 6e-8 and 5e-9. Matching needs them, because adding d may cancel the leading digits. */
        const double unit = is.matched ? PI * PI : 1, unit2 = unit * unit;
        if (is.bf16 && !is.matched) {
            EACH(cosine[j] = -1.19943417 / (PI * PI * PI * PI * PI * PI));
            HORNER(cosine, 4.03288060 / (PI * PI * PI * PI));
            HORNER(cosine, -4.93325551 / (PI * PI));
            HORNER(cosine, 1);
            EACH(sine[j] = 2.32663558 / (PI * PI * PI * PI * PI));
            HORNER(sine, -5.14580479 / (PI * PI * PI));
            HORNER(sine, 3.14125279 / PI);
        } else {
            EACH(cosine[j] = 2.31903414e-5 * unit2 * unit2);
            HORNER(cosine, -1.38557598e-3 * unit2 * unit);
            HORNER(cosine, 4.16639671e-2 * unit2);
            HORNER(cosine, -0.499999315 * unit);
            HORNER(cosine, 1);
            EACH(sine[j] = 2.59966259e-6 * unit2 * unit2 * unit);
            HORNER(sine, -1.98064386e-4 * unit2 * unit2);
            HORNER(sine, 8.33301526e-3 * unit2 * unit);
            HORNER(sine, -0.166666567 * unit2);
            HORNER(sine, unit);
        }
        EACH(result[j] = is.backward ? MAD(-r[j], sine[j], cosine[j]) : cosine[j]);
        EACH(result[j] = is.matched && !is.backward ? MAD(factor[j], result[j], CONSTANT(D)) : factor[j] * result[j]);
        EACH(store(result, out, i, j, is));
    }
}

/* The loops measure z in half turns, so they get a/π and b/π. In c's place they get c·π, or a·c for the slope.
 * A NaN comes out as one that survives the rounding to bf16. */
INLINE float constant_of(const Job *job, int row, Py_ssize_t channel) {
    const float *column = job->constants + channel;
    double scale = row <= B ? 1 / PI : row == D ? 1 : job->grad ? column[A * job->channels] : PI;
    float constant = (float)(column[row * job->channels] * scale);
    return constant == constant ? constant : float_of(0x7fc00000);
}

/* Spell out the constants of the first elements, so that a group reads its own side by side. They repeat after
 * `period` elements, which is even and at least a group, and the table goes on for a group more. It has the rows
 * a, b, c and d for each element of a word. Returns the memory to free, or NULL if there was none. */
static void *make_table(Job *job) {
    const Py_ssize_t cycle = job->channels * job->run * (1 + job->channels * job->run % 2);
    const int bf16 = job->type == BF16;
    job->period = (GROUP + cycle - 1) / cycle * cycle;
    /* Rows that start on a cache line load faster. */
    job->width = (((job->period + GROUP) >> bf16) + WORDS - 1) / WORDS * WORDS;
    char *memory = malloc(sizeof(float) * (4 << bf16) * job->width + 64);
    if (!memory)
        return NULL;
    job->table = (float *)(memory + 64 - (uintptr_t)memory % 64);
    for (Py_ssize_t i = 0, channel = 0, left = job->run; i < job->period + GROUP; i++) {
        for (int row = 0; row < 4; row++)
            job->table[(4 * (i & bf16) + row) * job->width + (i >> bf16)] = constant_of(job, row, channel);
        if (!--left) {
            left = job->run;
            channel = channel + 1 < job->channels ? channel + 1 : 0;
        }
    }
    return memory;
}

static float element(const Job *job, const char *array, Py_ssize_t i) {
    return job->type == BF16 ? float_of((uint32_t)((const uint16_t *)array)[i] << 16) : ((const float *)array)[i];
}

/* Compute again, with libm, the elements whose z is far. */
static void mend_far(const Job *job, Py_ssize_t begin, Py_ssize_t end) {
    for (Py_ssize_t i = begin; i < end; i++) {
        float row[4] = {1, 0, 1, 0};
        for (int r = 0; job->constants && r < 4; r++)
            row[r] = job->constants[r * job->channels + i / job->run % job->channels];
        float z = row[A] * element(job, job->x, i) + row[B];
        if (!(fabsf(z) > FAR))
            continue;
        float result = job->grad ? row[A] * row[C] * element(job, job->grad, i) * (cosf(z) - z * sinf(z))
                                 : row[C] * (z * cosf(z)) + row[D];
        if (job->type == BF16)
            ((uint16_t *)job->out)[i] = result == result ? rounded_to_bf16(result) >> 16 : 0x7fc0;
        else
            ((float *)job->out)[i] = result;
    }
}

/* `begin` is even. */
INLINE void compute_span(const Job *job, Py_ssize_t begin, Py_ssize_t end, Case is) {
    const Py_ssize_t size = is.bf16 ? 2 : 4, width = job->width, period = job->period;
    const char *const all_x = job->x, *const all_grad = job->grad;
    char *const all_out = job->out;
    const float *const table = job->table;
    Py_ssize_t place = is.matched == BY_TABLE ? begin % period : 0;
    Py_ssize_t channel = is.matched == BY_RUN ? begin / job->run % job->channels : 0;
    Py_ssize_t run_end = is.matched == BY_RUN ? (begin / job->run + 1) * job->run : end;
    while (begin < end) {
        /* A stretch lies within one run. Its last group may spill into the next, which then overwrites that. */
        Py_ssize_t stop = begin + STRETCH < run_end ? begin + STRETCH : run_end;
        stop = stop < end ? stop : end;
        float of_run[4];
        for (int row = 0; is.matched == BY_RUN && row < 4; row++)
            of_run[row] = constant_of(job, row, channel);
        int32_t largest[WORDS] = {0}, largest_of_all = 0;
        for (Py_ssize_t start = begin; start < stop; start += GROUP) {
            const char *x = all_x + start * size, *grad = is.backward ? all_grad + start * size : NULL;
            char *out = all_out + start * size;
            for (int line = AHEAD; line < AHEAD + GROUP * size; line += 64) {
                PREFETCH((uintptr_t)x + line);
                PREFETCH((uintptr_t)out + line);
                if (is.backward)
                    PREFETCH((uintptr_t)grad + line);
            }
            /* Past `end` nothing may be touched, so there the group is computed in a copy, padded with zeros. */
            float last_x[GROUP], last_grad[GROUP], last_out[GROUP];
            const int is_last = start + GROUP > end;
            if (RARELY(is_last)) {
                x = memcpy(memset(last_x, 0, sizeof last_x), x, (end - start) * size);
                if (is.backward)
                    grad = memcpy(memset(last_grad, 0, sizeof last_grad), grad, (end - start) * size);
                out = (char *)last_out;
            }
            compute_group(x, grad, out, is.matched == BY_TABLE ? table + (place >> is.bf16) : of_run, width, largest, is);
            if (RARELY(is_last))
                memcpy(all_out + start * size, last_out, (end - start) * size);
            if (is.matched == BY_TABLE)
                place += place + GROUP < period ? GROUP : GROUP - period;
        }
#pragma GCC unroll 1
        for (int i = 0; i < WORDS; i++)
            largest_of_all = larger(largest_of_all, largest[i]);
        if (RARELY(largest_of_all > magnitude(is.matched ? FAR / 4 : FAR)))
            mend_far(job, begin, stop);
        begin = stop;
        if (is.matched == BY_RUN && stop == run_end) {
            run_end += job->run;
            channel = channel + 1 < job->channels ? channel + 1 : 0;
        }
    }
}

#define EITHER_MATCHING(...)                                                                             \
    (job->table       ? compute_span(job, begin, end, (Case){__VA_ARGS__, BY_TABLE})                     \
     : job->constants ? compute_span(job, begin, end, (Case){__VA_ARGS__, BY_RUN})                       \
                      : compute_span(job, begin, end, (Case){__VA_ARGS__, PLAIN}))
#define EITHER_PASS(bf16) (job->grad ? EITHER_MATCHING(fused, bf16, 1) : EITHER_MATCHING(fused, bf16, 0))

INLINE void gcu_span(const Job *job, Py_ssize_t begin, Py_ssize_t end, int fused) {
    job->type == BF16 ? EITHER_PASS(1) : EITHER_PASS(0);
}

#undef MAD
