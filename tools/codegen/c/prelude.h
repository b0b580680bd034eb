/* What generated kernels may call. A module gets only the paragraphs that it needs, so each defines one name, holds no
   blank line, and follows those that it uses. Nothing here branches or calls libm, so loops over it vectorise. */

#define HL_INLINE static inline __attribute__((always_inline))

HL_INLINE float hl_fma(float a, float b, float c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    return __builtin_fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

HL_INLINE uint32_t hl_bits(float x) { return (union { float f; uint32_t u; }){.f = x}.u; }

HL_INLINE float hl_float(uint32_t x) { return (union { float f; uint32_t u; }){.u = x}.f; }

/* By bits: given ?: a compiler may copy the code that follows into both branches, and then not vectorise it. */
HL_INLINE float hl_where(_Bool condition, float yes, float no) {
    const uint32_t mask = -(uint32_t)condition;
    return hl_float(hl_bits(no) ^ ((hl_bits(yes) ^ hl_bits(no)) & mask));
}

/* NaN in either argument gives NaN, as in torch. */
HL_INLINE float hl_max(float a, float b) { return hl_where((a < b) | (b != b), b, a); }

/* NaN in either argument gives NaN, as in torch. */
HL_INLINE float hl_min(float a, float b) { return hl_where((a > b) | (b != b), b, a); }

HL_INLINE int64_t hl_int_max(int64_t a, int64_t b) { return a < b ? b : a; }

HL_INLINE int64_t hl_int_min(int64_t a, int64_t b) { return a > b ? b : a; }

/* Integers wrap around, as in torch. C promises that only of unsigned ones. */
HL_INLINE int64_t hl_int_add(uint64_t a, uint64_t b) { return a + b; }

HL_INLINE int64_t hl_int_sub(uint64_t a, uint64_t b) { return a - b; }

HL_INLINE int64_t hl_int_mul(uint64_t a, uint64_t b) { return a * b; }

HL_INLINE int64_t hl_int_neg(uint64_t a) { return -a; }

HL_INLINE int64_t hl_int_abs(int64_t a) { return a < 0 ? hl_int_neg(a) : a; }

/* The position itself. Where gcc 12 can prove that a gather's position is 0 or 1, it takes a comparison's vector mask
   for it, and reads elsewhere. It cannot know that the count of threads is positive. */
HL_INLINE int64_t hl_hidden(int64_t position, int threads) { return position ^ (threads >> 31); }

HL_INLINE int64_t hl_int32(int64_t a) { return (int32_t)a; }

HL_INLINE int64_t hl_int_int16(int64_t a) { return (int16_t)a; }

HL_INLINE int64_t hl_int_int8(int64_t a) { return (int8_t)a; }

HL_INLINE int64_t hl_int_uint8(int64_t a) { return (uint8_t)a; }

HL_INLINE int64_t hl_int_bit_and(int64_t a, int64_t b) { return a & b; }

HL_INLINE int64_t hl_int_bit_or(int64_t a, int64_t b) { return a | b; }

HL_INLINE int64_t hl_int_bit_xor(int64_t a, int64_t b) { return a ^ b; }

HL_INLINE int64_t hl_int_shl(uint64_t a, uint64_t count) { return (a << (count & 63)) & -(uint64_t)(count < 64); }

HL_INLINE int64_t hl_int_shr(int64_t a, uint64_t count) { return a >> (count < 63 ? count : 63); }

/* Rounds down, and cannot trap. */
HL_INLINE int64_t hl_int_floordiv(int64_t a, int64_t b) {
    return b == 0 || b == -1 ? a * b : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

HL_INLINE int64_t hl_int_quotient(int64_t a, int64_t b) { return b == 0 ? a : b == -1 ? hl_int_neg(a) : a / b; }

HL_INLINE int64_t hl_int_int_pow(uint64_t a, int64_t count) {
    uint64_t result = count >= 0 || a == 1 || a == (uint64_t)-1;
    for (uint64_t left = count < 0 ? count & 1 : count; left; left >>= 1, a *= a) result *= left & 1 ? a : 1;
    return result;
}

HL_INLINE int64_t hl_int_mod(int64_t a, int64_t b) { return a - hl_int_floordiv(a, b) * b; }

HL_INLINE float hl_floordiv(float a, float b) { return __builtin_floor((double)a / b); }

HL_INLINE float hl_mod(float a, float b) { return a - __builtin_floor((double)a / b) * b; }

/* A product, corrected by its remainder: it rounds as the division does, in a quarter of the time. */
HL_INLINE float hl_div_by_constant(float x, float divisor) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    const float rough = x * (1.0f / divisor), excess = __builtin_fmaf(rough, divisor, -x);
    return hl_where(__builtin_fabsf(rough) < __builtin_inff(), __builtin_fmaf(-excess, 1.0f / divisor, rough), rough);
#else
    return x / divisor;
#endif
}

HL_INLINE float hl_rsqrt(float x) { return 1.0f / __builtin_sqrtf(x); }

HL_INLINE float hl_binade(float x) { return hl_float(hl_bits(x) & 0x7f800000); }

/* 24 random bits. What depends on the key alone leaves the loop. */
HL_INLINE int32_t hl_level(uint64_t key, uint64_t index) {
    key *= 0x9E3779B97F4A7C15u;
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9u;
    key = (key ^ key >> 27) * 0x94D049BB133111EBu;
    key ^= key >> 31;
    const uint32_t high = (uint32_t)(index >> 32) * 0x85EBCA6Bu;
    uint32_t x = (uint32_t)index * 0x9E3779B1u + high + (uint32_t)key;
    x = (x ^ x >> 16) * 0x21F0AAADu;
    x = (x ^ x >> 15 ^ high ^ (uint32_t)(key >> 32)) * 0x735A2D97u;
    return x >> 8;
}

HL_INLINE float hl_survives(uint64_t key, uint64_t index, int32_t threshold) {
    return hl_where(hl_level(key, index) >= threshold, 1.0f, 0.0f);
}

HL_INLINE float hl_uniform(uint64_t key, uint64_t index) { return hl_level(key, index) * 0x1p-24f; }

HL_INLINE float hl_from_bf16(uint16_t x) { return hl_float((uint32_t)x << 16); }

HL_INLINE uint16_t hl_to_bf16(float x) {
    const uint32_t nearest_even = hl_bits(x) + 0x7fff + (hl_bits(x) >> 16 & 1);
    return (x != x ? 0x7fc00000 : nearest_even) >> 16;
}

HL_INLINE float hl_from_f16(uint16_t x) {
    const uint32_t size = (uint32_t)(x & 0x7fff) << 13;
    const uint32_t normal = size + (size >= 31u << 23 ? 224u << 23 : 112u << 23);
    const uint32_t subnormal = hl_bits(hl_float(size + (113u << 23)) - 0x1p-14f);
    return hl_float((size < 1u << 23 ? subnormal : normal) | (uint32_t)(x & 0x8000) << 16);
}

HL_INLINE uint16_t hl_to_f16(float x) {
    const uint32_t size = hl_bits(x) & 0x7fffffff;
    const uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const uint32_t subnormal = hl_bits(hl_float(size) + 0.5f) - hl_bits(0.5f); /* floats near 0.5 are 2^-24 apart */
    const uint32_t finite = size < 113u << 23 ? subnormal : normal;
    return (size < 143u << 23 ? finite : x != x ? 0x7e00 : 0x7c00) | (hl_bits(x) >> 16 & 0x8000);
}

HL_INLINE float hl_half(float x) { return hl_from_f16(hl_to_f16(x)); }

HL_INLINE float hl_bfloat(float x) { return hl_from_bf16(hl_to_bf16(x)); }

HL_INLINE float hl_from_f32(uint32_t x) { return hl_float(x); }

HL_INLINE uint32_t hl_to_f32(float x) { return hl_bits(x); }

HL_INLINE float hl_from_f8_e5m2(uint8_t x) { return hl_from_f16(x << 8); }

/* Its bits, moved up, are a float16 that is 256 times too small. */
HL_INLINE float hl_from_f8_e4m3fn(uint8_t x) {
    return hl_from_f16((x & 0x80) << 8 | ((x & 0x7f) == 0x7f ? 0x7e00 : (x & 0x7f) << 7)) * 256.0f;
}

/* The nearest 8-bit float with so many bits of fraction and this bias. Codes stop at `most`, but for NaN's. */
HL_INLINE uint8_t hl_to_f8(float x, int fraction, uint32_t bias, uint32_t most) {
    const uint32_t size = hl_bits(x) & 0x7fffffff, lost = 23 - fraction, magic = (128 - bias + lost) << 23;
    const uint32_t normal = (size - ((127 - bias) << 23) + (1u << (lost - 1)) - 1 + (size >> lost & 1)) >> lost;
    const uint32_t subnormal = hl_bits(hl_float(size) + hl_float(magic)) - magic;
    const uint32_t code = subnormal ^ ((subnormal ^ normal) & -(uint32_t)(size >= (128 - bias) << 23));
    return (code < most ? code : most) | (x != x ? 0x7f : 0) | (hl_bits(x) >> 24 & 0x80);
}

HL_INLINE uint8_t hl_to_f8_e4m3fn(float x) { return hl_to_f8(x, 3, 7, 0x7e); }

HL_INLINE uint8_t hl_to_e4m3_or_nan(float x) { return hl_to_f8(x, 3, 7, 0x7f); }

HL_INLINE uint8_t hl_to_f8_e5m2(float x) { return hl_to_f8(x, 2, 15, 0x7c); }

HL_INLINE float hl_e4m3(float x) { return hl_from_f8_e4m3fn(hl_to_f8_e4m3fn(x)); }

HL_INLINE float hl_e4m3_or_nan(float x) { return hl_from_f8_e4m3fn(hl_to_e4m3_or_nan(x)); }

HL_INLINE float hl_e5m2(float x) { return hl_from_f8_e5m2(hl_to_f8_e5m2(x)); }

/* e^x = 2^n (1 + q). Returns q, and leaves n + bias in the low bits of `exponent`.
   Adding 1.5 * 2^23 rounds a float to an integer. */
HL_INLINE float hl_exp_parts(float x, int bias, uint32_t *exponent) {
    const float magic = 0x1.8p23f + bias;
    const float rounded = hl_fma(x, 1.44269504f, magic), n = rounded - magic;
    const float r = hl_fma(n, -1.42860677e-6f, hl_fma(n, -0.693145752f, x));
    float p = hl_fma(r, 0.0013870696f, 0.008366272f);
    p = hl_fma(r, p, 0.041667435f);
    p = hl_fma(r, p, 0.16666546f);
    p = hl_fma(r, p, 0.49999997f);
    *exponent = hl_bits(rounded);
    return hl_fma(r * r, p, r);
}

/* Scales by 2^n in two halves, so that results near overflow and subnormal ones are right. */
HL_INLINE float hl_exp(float x) {
    uint32_t n;
    const float q = hl_exp_parts(x, 254, &n), half = hl_float(n >> 1 << 23);
    const float y = hl_fma(q, half, half) * hl_float((n - (n >> 1)) << 23);
    return hl_where(x < -104.0f, 0.0f, hl_where(x > 89.0f, __builtin_inff(), y));
}

/* The nearest whole power is split off exactly, so whole arguments give exact results. */
HL_INLINE float hl_exp2(float x) {
    const float magic = 0x1.8p23f + 254, rounded = x + magic;
    const uint32_t n = hl_bits(rounded);
    const float y = hl_exp((x - (rounded - magic)) * 0.693147181f) * hl_float(n >> 1 << 23);
    return hl_where(x < -151.0f, 0.0f, hl_where(x > 129.0f, __builtin_inff(), y * hl_float((n - (n >> 1)) << 23)));
}

HL_INLINE float hl_expm1(float x) {
    uint32_t n;
    const float q = hl_exp_parts(x, 126, &n), scale = hl_float(n << 23);
    const float y = 2.0f * hl_fma(q, scale, scale - 0.5f);
    return hl_where(x < -20.0f, -1.0f, hl_where(x > 89.0f, __builtin_inff(), y));
}

HL_INLINE float hl_sigmoid(float x) {
    uint32_t n;
    const float q = hl_exp_parts(-x, 127, &n), scale = hl_float(n << 23);
    const float y = 1.0f / hl_fma(q, scale, scale + 1.0f);
    return hl_where(x < -88.3f, 0.0f, hl_where(x > 20.0f, 1.0f, y));
}

HL_INLINE float hl_tanh(float x) {
    uint32_t n;
    const float size = __builtin_fabsf(x), q = hl_exp_parts(-2.0f * size, 127, &n), scale = hl_float(n << 23);
    const float y = hl_fma(q, scale, scale - 1.0f) / hl_fma(q, scale, scale + 1.0f);
    return __builtin_copysignf(hl_where(size > 10.0f, 1.0f, y), x);
}

/* erf(x) = 1 - e^(x p(x)), where p is a minimax fit on 0..4. */
HL_INLINE float hl_erf(float x) {
    const float size = __builtin_fabsf(x);
    uint32_t n;
    float p = hl_fma(size, -3.482074e-5f, 0.00034351958f);
    p = hl_fma(size, p, -0.0011614645f);
    p = hl_fma(size, p, -0.00030921286f);
    p = hl_fma(size, p, 0.01937993f);
    p = hl_fma(size, p, -0.10282924f);
    p = hl_fma(size, p, -0.63661516f);
    p = hl_fma(size, p, -1.1283792f);
    const float q = hl_exp_parts(size * p, 127, &n), scale = hl_float(n << 23);
    return __builtin_copysignf(hl_where(size > 4.0f, 1.0f, hl_fma(q, scale, scale - 1.0f)), x);
}

/* tanh(log(1 + e)) = e (e + 2) / (e (e + 2) + 2) */
HL_INLINE float hl_mish(float x) {
    const float e = hl_exp(x), n = e * (e + 2.0f);
    return hl_where(x > 20.0f, x, x * (n / (n + 2.0f)));
}

/* x = 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). The base is given by its logarithms of 2 and of e. */
HL_INLINE float hl_logarithm(float x, float of_two, float of_e) {
    const uint32_t bits = hl_bits(x * hl_where(x < 0x1p-126f, 0x1p24f, 1.0f)), above = bits - 0x3f3504f3;
    const float n = (float)((int32_t)above >> 23) - hl_where(x < 0x1p-126f, 24.0f, 0.0f);
    const float f = hl_float(bits - (above & 0xff800000)) - 1.0f;
    float p = hl_fma(f, -0.07624563f, 0.12910962f);
    p = hl_fma(f, p, -0.13245289f);
    p = hl_fma(f, p, 0.14180936f);
    p = hl_fma(f, p, -0.16608667f);
    p = hl_fma(f, p, 0.20002007f);
    p = hl_fma(f, p, -0.25001603f);
    p = hl_fma(f, p, 0.33333325f);
    p = hl_fma(f, p, -0.49999988f);
    const float y = hl_fma(n, of_two, of_e * hl_fma(f * f, p, f));
    const float edge = hl_where(x == 0.0f, -__builtin_inff(), hl_where(x < 0.0f, __builtin_nanf(""), x));
    return hl_where(hl_bits(x) - 1 < 0x7f7fffff, y, edge);
}

HL_INLINE float hl_log(float x) { return hl_logarithm(x, 0.693147181f, 1.0f); }

HL_INLINE float hl_log2(float x) { return hl_logarithm(x, 1.0f, 1.44269504f); }

/* Adds back what rounding 1 + x lost. */
HL_INLINE float hl_log1p(float x) {
    const float u = 1.0f + x, lost = (x - (u - 1.0f)) / u;
    return hl_log(u) + hl_where(lost == lost, lost, 0.0f);
}

/* In double, since y log2(x) needs more bits than the result has. Exact powers come out exact. */
HL_INLINE float hl_pow(float x, float y) {
    const float size = __builtin_fabsf(x);
    const uint32_t bits = hl_bits(size * hl_where(size < 0x1p-126f, 0x1p24f, 1.0f)), above = bits - 0x3f3504f3;
    const float n = (float)((int32_t)above >> 23) - hl_where(size < 0x1p-126f, 24.0f, 0.0f);
    const double m = hl_float(bits - (above & 0xff800000)), s = (m - 1) / (m + 1), q = s * s;
    const double tail = 1. / 9 + q * (1. / 11 + q * (1. / 13 + q * (1. / 15)));
    const double t = y * (n + 2.8853900817779268 * s * (1 + q * (1. / 3 + q * (1. / 5 + q * (1. / 7 + q * tail)))));
    const float rounded = (float)t + (0x1.8p23f + 254);
    const double r = (t - (rounded - (0x1.8p23f + 254))) * 0.6931471805599453;
    const double high = 1. / 120 + r * (1. / 720 + r * (1. / 5040 + r * (1. / 40320 + r * (1. / 362880))));
    const double near = 1 + r * (1 + r * (1. / 2 + r * (1. / 6 + r * (1. / 24 + r * high))));
    const uint32_t power = hl_bits(rounded);
    const float usual = near * hl_float(power >> 1 << 23) * hl_float((power - (power >> 1)) << 23);
    const _Bool extreme = (size == 0) | (size == __builtin_inff()) | (__builtin_fabsf((float)t) > 200.0f);
    const float result = hl_where(extreme, hl_where((size > 1) == (y > 0), __builtin_inff(), 0.0f), usual);
    const _Bool whole = __builtin_rintf(y) == y, odd = whole & (__builtin_rintf(y * 0.5f) != y * 0.5f);
    const _Bool undefined = (x != x) | (y != y) | ((x < 0) & !whole & (size < __builtin_inff()));
    const float either = hl_where((size == 1) | (y == 0), 1.0f, result);
    const float with_sign = hl_float(hl_bits(either) | (hl_bits(x) & (uint32_t)odd << 31));
    return hl_where(undefined & (x != 1) & (y != 0), __builtin_nanf(""), with_sign);
}

/* sin(x + pi * shift). 1/pi comes in pieces of 29 bits, whose products with x are exact in double. The pieces that
   would give a whole number of turns are skipped, so every float is reduced right. */
HL_INLINE float hl_wave(float x, double shift) {
    const double w = x, size = __builtin_fabs(w);
    double a = 0x1.45f306cp-2, b = 0x1.c9c882ap-30, c = 0x1.4fe13abe8fa9ap-60;
    if (size >= 0x1p53) a = 0x1.c9c882ap-30, b = 0x1.4fe13aap-60, c = 0x1.e8fa9a6ee06dbp-88;
    if (size >= 0x1p82) a = 0x1.4fe13aap-60, b = 0x1.e8fa9a6p-88, c = 0x1.dc0db6295993cp-117;
    if (size >= 0x1p111) a = 0x1.e8fa9a6p-88, b = 0x1.dc0db62p-117, c = 0x1.2b32788720840p-146;
    a = w * a - 2.0 * __builtin_rint(w * a * 0.5);
    b = w * b - 2.0 * __builtin_rint(w * b * 0.5);
    const double n = __builtin_rint(a + shift + b + w * c), r = a + (shift - n) + b + w * c;
    const float s = r * r;
    float p = hl_fma(s, 0.07969464f, -0.599367f);
    p = hl_fma(s, p, 2.550259f);
    p = hl_fma(s, p, -5.1677203f);
    const float y = (n == 2.0 * __builtin_rint(n * 0.5) ? r : -r) * hl_fma(s, p, 3.1415927f);
    return hl_max(hl_min(y, 1.0f), -1.0f);
}

HL_INLINE float hl_sin(float x) { return hl_wave(x, 0.0); }

HL_INLINE float hl_cos(float x) { return hl_wave(x, 0.5); }

/* A running sum or product in double, as torch keeps it. Returns the total, for the next stretch to go on from. */
HL_INLINE double hl_scan(const float *from, float *to, int64_t count, double total, int product) {
    int64_t done = 0;
#if defined(__AVX512F__) && (defined(__clang__) || __GNUC__ >= 12)
    typedef float floats __attribute__((vector_size(32), aligned(4), may_alias));
    typedef double doubles __attribute__((vector_size(64)));
    const doubles none = (doubles){0} + (double)product;
    doubles before = (doubles){0} + total;
    for (; done + 8 <= count; done += 8) {
        const float *x = from + done;
        doubles run = {x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]};
        doubles earlier = __builtin_shufflevector(none, run, 7, 8, 9, 10, 11, 12, 13, 14);
        run = product ? run * earlier : run + earlier;
        earlier = __builtin_shufflevector(none, run, 6, 7, 8, 9, 10, 11, 12, 13);
        run = product ? run * earlier : run + earlier;
        earlier = __builtin_shufflevector(none, run, 4, 5, 6, 7, 8, 9, 10, 11);
        run = product ? run * earlier : run + earlier;
        run = product ? run * before : run + before;
        *(floats *)(to + done) = __builtin_convertvector(run, floats);
        before = __builtin_shufflevector(run, run, 7, 7, 7, 7, 7, 7, 7, 7);
    }
    total = before[0];
#endif
    for (; done < count; done++) {
        total = product ? total * from[done] : total + from[done];
        to[done] = total;
    }
    return total;
}

HL_INLINE _Bool hl_precedes(int64_t key, int32_t at, int64_t other, int32_t other_at) {
    return (key > other) | ((key == other) & (at < other_at));
}

/* Puts a term in a free place of a heap, in which no term precedes its children. */
HL_INLINE void hl_sift(int64_t *keys, int32_t *at, int64_t count, int64_t free, int64_t key, int32_t place) {
    for (int64_t child; (child = 2 * free + 1) < count; free = child) {
        child += child + 1 < count && hl_precedes(keys[child], at[child], keys[child + 1], at[child + 1]);
        if (!hl_precedes(key, place, keys[child], at[child])) break;
        keys[free] = keys[child], at[free] = at[child];
    }
    keys[free] = key, at[free] = place;
}

/* Leaves the first `count` of the terms at the front, in order: greater keys first, and then lower positions. */
HL_INLINE void hl_top(int64_t *keys, int32_t *at, int64_t length, int64_t count) {
    for (int64_t i = count / 2; i--;) hl_sift(keys, at, count, i, keys[i], at[i]);
    for (int64_t i = count; i < length; i++)
        if (keys[i] >= keys[0] && hl_precedes(keys[i], at[i], keys[0], at[0])) hl_sift(keys, at, count, 0, keys[i], at[i]);
    while (--count) {
        const int64_t key = keys[count];
        const int32_t place = at[count];
        keys[count] = keys[0], at[count] = at[0];
        hl_sift(keys, at, count, 0, key, place);
    }
}

#define HL_FOLD_STEP(lane, half, lanes, step, ...) \
    if (step < lanes) { \
        enum { half = step }; \
        _Pragma("omp simd") for (int lane = 0; lane < half; lane++) __VA_ARGS__ \
    }

/* Runs a body over the lower half of a power of two of lanes, then over half of those, and so on down to one. */
#define HL_FOLD(lane, half, lanes, ...) \
    for (int64_t half = lanes / 2; half > 32; half /= 2) \
        for (int64_t lane = 0; lane < half; lane++) __VA_ARGS__ \
    HL_FOLD_STEP(lane, half, lanes, 32, __VA_ARGS__) \
    HL_FOLD_STEP(lane, half, lanes, 16, __VA_ARGS__) \
    HL_FOLD_STEP(lane, half, lanes, 8, __VA_ARGS__) \
    HL_FOLD_STEP(lane, half, lanes, 4, __VA_ARGS__) \
    HL_FOLD_STEP(lane, half, lanes, 2, __VA_ARGS__) \
    HL_FOLD_STEP(lane, half, lanes, 1, __VA_ARGS__)

/* Asks for cache lines that will be needed soon, in L1 or in L2. The address need not be inside a tensor. */
HL_INLINE void hl_prefetch(const void *tensor, int64_t start, int bytes, int level) {
#pragma GCC unroll 16
    for (int line = 0; line < bytes; line += 64) {
        const void *address = (const void *)((uintptr_t)tensor + start + line);
        level == 1 ? __builtin_prefetch(address, 0, 3) : __builtin_prefetch(address, 0, 2);
    }
}

/* A fresh tensor then takes one page fault for each 2 MiB, not for each 4 KiB. */
HL_INLINE void hl_huge_pages(void *tensor, int64_t bytes) {
#ifdef __linux__
    extern int madvise(void *, unsigned long, int);
    const uintptr_t page = 2 << 20, start = ((uintptr_t)tensor + page - 1) & -page;
    madvise((void *)start, ((uintptr_t)tensor + bytes - start) & -page, 14 /* MADV_HUGEPAGE */);
#endif
}
