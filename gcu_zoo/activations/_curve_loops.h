/* Any curve of curves.py, whose classes give the formulas. This file is included twice: for float and for double.
 *
 * A block goes through several short loops, which run faster than one long chain of dependent steps. */

#if DOUBLE
#define Real double
#define Bits uint64_t
#define NAMED(name) name##_double
#define LIBM(name) name
#define SERIES_TERMS 12
#else
#define Real float
#define Bits uint32_t
#define NAMED(name) name##_float
#define LIBM(name) name##f
#define SERIES_TERMS 8
#endif
#define MAD(a, b, c) (fused ? LIBM(fma)(a, b, c) : (a) * (b) + (c))
#define FOR_BLOCK for (int i = 0; i < BLOCK; i++)

typedef union {
    Real real;
    Bits bits;
} NAMED(Word);
#define BITS(value) ((NAMED(Word)){.real = (value)}.bits)
#define FROM_BITS(value) ((NAMED(Word)){.bits = (value)}.real)

INLINE void NAMED(sine_and_cosine)(const Real *__restrict x, Real frequency, Real *__restrict sine,
                                   Real *__restrict cosine, int fused) {
    Real r[BLOCK];
    Bits sign[BLOCK], far = 0;
    /* z = kπ + r with |r| ≤ π/2. Adding the rounder leaves k's parity in the last bit. */
    const Real rounder = DOUBLE ? 6755399441055744.0 : ROUNDER;
    FOR_BLOCK {
        Real z = x[i] * frequency, shifted = MAD(z, (Real)(1 / PI), rounder), k = shifted - rounder;
        far |= BITS(FAR) - BITS(LIBM(fabs)(z)); /* This sets the top bit if z is larger. */
        sign[i] = BITS(shifted) << (8 * sizeof(Bits) - 1);
        /* π comes in pieces, so that the products with k lose nothing. */
#if DOUBLE
        r[i] = MAD(k, -1.2154201013012384e-10, MAD(k, -3.1415926534682512, z));
#else
        r[i] = MAD(k, -1.50995799e-7f, MAD(k, -9.67502594e-4f, MAD(k, -3.140625f, z)));
#endif
    }
    /* Polynomials in r², highest power first, for cos r and for sin(r)/r. They are as exact as their type. */
#if DOUBLE
    const Real even[] = {4.627646089543635e-14, -1.1464687487845909e-11, 2.0876630792310255e-9, -2.755731776616188e-7,
                         2.4801587292437113e-5, -1.3888888888860676e-3,  4.166666666666634e-2,  -0.5, 1};
    const Real odd[] = {2.731428986122616e-15,  -7.643969031052769e-13, 1.6058977272815506e-10, -2.5052107616384595e-8,
                        2.755731921915843e-6,   -1.9841269841254955e-4, 8.333333333333316e-3,   -1 / 6.0, 1};
#else
    const Real even[] = {2.31903414e-5f, -1.38557598e-3f, 4.16639671e-2f, -0.499999315f, 1};
    const Real odd[] = {2.59966259e-6f, -1.98064386e-4f, 8.33301526e-3f, -0.166666567f, 1};
#endif
    FOR_BLOCK {
        Real r2 = r[i] * r[i], c = even[0], s = odd[0];
        for (size_t term = 1; term < sizeof even / sizeof *even; term++)
            c = MAD(c, r2, even[term]), s = MAD(s, r2, odd[term]);
        cosine[i] = FROM_BITS(BITS(c) ^ sign[i]);
        sine[i] = FROM_BITS(BITS(s * r[i]) ^ sign[i]);
    }
    if (RARELY(far >> (8 * sizeof(Bits) - 1)))
        FOR_BLOCK if (LIBM(fabs)(x[i] * frequency) > FAR) {
            sine[i] = LIBM(sin)(x[i] * frequency);
            cosine[i] = LIBM(cos)(x[i] * frequency);
        }
}

/* Adds the derivative of weight·sinc(x − centre) to `sum`. The centre is ±π, so sin(x − centre) is −sin x. */
INLINE void NAMED(add_sinc)(const Real *__restrict x, const Real *sine, const Real *cosine, Real *__restrict sum,
                            Real weight, Real centre, int order, const double *series, int fused) {
    Real inverse[BLOCK], far[BLOCK], terms[SERIES_TERMS];
    FOR_BLOCK inverse[i] = 1 / (x[i] - centre), far[i] = -sine[i] * inverse[i];
    for (int n = 1; n <= order; n++) {
        const Real *wave = n % 2 ? cosine : sine, sign = n % 4 < 2 ? -1 : 1;
        FOR_BLOCK far[i] = MAD((Real)-n, far[i], sign * wave[i]) * inverse[i];
    }
    for (int term = 0; term < SERIES_TERMS; term++)
        terms[term] = (Real)series[term];
    const Real is_odd = order % 2;
    FOR_BLOCK {
        Real u = x[i] - centre, u2 = u * u, near = terms[SERIES_TERMS - 1];
        for (int term = SERIES_TERMS - 2; term >= 0; term--)
            near = MAD(near, u2, terms[term]);
        near *= MAD(is_odd, u, 1 - is_odd);
        /* A mask chooses, because a branch would keep the loop from being vectorised. 2 is NEAR in curves.py. */
        Bits is_near = -((BITS(u2) - BITS(4)) >> (8 * sizeof(Bits) - 1));
        sum[i] = MAD(weight, FROM_BITS((BITS(near) & is_near) | (BITS(far[i]) & ~is_near)), sum[i]);
    }
}

INLINE void NAMED(curve_block)(const Job *job, const Real *__restrict x, Real *__restrict out, int fused) {
    Real sine[BLOCK], cosine[BLOCK];
    const double *numbers = job->numbers;
    const Real a = numbers[0], b = numbers[1], c = numbers[2], d = numbers[3];
    if (job->kind != POLYNOMIAL)
        NAMED(sine_and_cosine)(x, job->kind == WAVE ? numbers[4] : 1, sine, cosine, fused);
    if (job->kind == WAVE)
        FOR_BLOCK out[i] = MAD(MAD(b, x[i], a), cosine[i], MAD(d, x[i], c) * sine[i]);
    else if (job->kind == RIPPLE)
        FOR_BLOCK out[i] = MAD(MAD(b, sine[i], c * cosine[i]), sine[i], a);
    else if (job->kind == POLYNOMIAL)
        FOR_BLOCK out[i] = MAD(MAD(MAD(d, x[i], c), x[i], b), x[i], a);
    else {
        FOR_BLOCK out[i] = 0;
        for (int side = 0; side < 2; side++)
            if (numbers[side])
                NAMED(add_sinc)(x, sine, cosine, out, numbers[side], side ? -PI : PI, (int)c, numbers + 3, fused);
    }
}

INLINE void NAMED(curve_span)(const Job *job, Py_ssize_t begin, Py_ssize_t end, int fused) {
    for (; begin < end; begin += BLOCK) {
        const Real *x = (const Real *)job->x + begin;
        Real *__restrict out = (Real *)job->out + begin, last_x[BLOCK], result[BLOCK];
        const int count = end - begin < BLOCK ? (int)(end - begin) : BLOCK;
        if (count < BLOCK) /* Past `end` nothing may be read, so the last block is a copy, padded with zeros. */
            x = memcpy(memset(last_x, 0, sizeof last_x), x, count * sizeof *x);
        NAMED(curve_block)(job, x, result, fused);
        if (job->grad) {
            const Real *__restrict grad = (const Real *)job->grad + begin;
            for (int i = 0; i < count; i++)
                out[i] = grad[i] * result[i];
        } else
            memcpy(out, result, count * sizeof *out);
    }
}

#undef Real
#undef Bits
#undef NAMED
#undef LIBM
#undef SERIES_TERMS
#undef MAD
