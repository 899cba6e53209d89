/* Sizes are formulas. An instruction is five words: an operation, the register of its result, and
 * three operand registers. A register holds an integer, or the bits of a double. Sums and products
 * stop at the ends of their range, so a size that overflows stays too large and is refused. */
enum {
    $operations
};

static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t saturated_sum(int64_t a, int64_t b) {
    if (b > 0 ? a > INT64_MAX - b : a < INT64_MIN - b) return b > 0 ? INT64_MAX : INT64_MIN;
    return a + b;
}

static int64_t saturated_product(int64_t a, int64_t b) {
    int64_t product;
    if (__builtin_mul_overflow(a, b, &product)) return (a ^ b) < 0 ? INT64_MIN : INT64_MAX;
    return product;
}

/* Rounds toward zero. A divisor of 0 gives 0. */
static int64_t quotient(int64_t a, int64_t b) {
    return b == 0 || b == -1 ? (int64_t)((uint64_t)a * (uint64_t)b) : a / b;
}

static double real_of(int64_t bits) {
    double x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

static int64_t bits_of(double x) {
    int64_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

/* The lowest offset at which `size` bytes miss every rival, and cross no multiple of `cap`.
 * `rivals` is a count, and then for each rival the registers of its start and its end. */
static int64_t first_fit(const int64_t *registers, int64_t size, const int64_t *rivals,
                         int64_t cap) {
    const int64_t mask = size >= 1024 ? 63 : 15;
    int64_t at = 0, began;
    do {
        began = at;
        for (int64_t n = 0; n < rivals[0]; n++) {
            const int64_t start = registers[rivals[2 * n + 1]], end = registers[rivals[2 * n + 2]];
            if (larger(at, start) < smaller(at + size, end)) {
                at = (end + mask) & ~mask;
                if (size > cap - at % cap) at += cap - at % cap;
            }
        }
    } while (at != began);
    return at;
}

/* Rounds `count` up to a multiple of `step`, or of a quarter of its highest bit if that is more. */
static int64_t coarsened(int64_t count, int64_t step) {
    step = larger(step, (int64_t)((UINT64_C(1) << 61) >> __builtin_clzll((uint64_t)count | 1)));
    return saturated_sum(count, step - 1) & -step;
}

static int64_t result_of(const int64_t *words, const int64_t *registers) {
    const int64_t a = registers[words[2]], b = registers[words[3]], c = registers[words[4]];
    const double x = real_of(a), y = real_of(b);
    switch (words[0]) {
    case OP_ADD: return larger(a, b) == INT64_MAX ? INT64_MAX : saturated_sum(a, b);
    case OP_MULTIPLY: return saturated_product(a, b);
    case OP_DIVIDE: return quotient(a, b);
    case OP_FLOOR_DIVIDE: return quotient(a, b) - (b != 0 && b != -1 && a % b && (a ^ b) < 0);
    case OP_MIN: return smaller(a, b);
    case OP_MAX: return larger(a, b);
    case OP_LESS: return a < b;
    case OP_EQUAL: return a == b;
    case OP_AND: return a & b;
    case OP_OR: return a | b;
    case OP_XOR: return a ^ b;
    case OP_SELECT: return a ? b : c;
    case OP_REAL_ADD: return bits_of(x + y);
    case OP_REAL_MULTIPLY: return bits_of(x * y);
    case OP_REAL_DIVIDE: return bits_of(x / y);
    case OP_FLOOR: return bits_of(floor(x));
    case OP_RINT: return bits_of(rint(x));
    case OP_SQRT: return bits_of(sqrt(x));
    case OP_SINGLE: return bits_of((float)x);
    case OP_FROM_INTEGER: return bits_of((double)a);
    case OP_TO_INTEGER:
        if (fabs(x) < -(double)INT64_MIN) return (int64_t)x;
        return x > 0 ? INT64_MAX : x < 0 ? INT64_MIN : 0;
    case OP_REAL_LESS: return x < y;
    case OP_REAL_EQUAL: return x == y;
    case OP_FIRST_FIT: return first_fit(registers, larger(a, 0), registers + words[3], c);
    default: return coarsened(a, b);
    }
}

static void evaluate(const int64_t *code, int64_t *registers, int64_t start, int64_t stop) {
    for (int64_t at = start; at < stop; at += 5) {
        registers[code[at + 1]] = result_of(code + at, registers);
    }
}
