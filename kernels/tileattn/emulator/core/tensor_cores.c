// mma and wgmma, with the hardware's own rounding.
//
// A tensor core multiplies exactly, aligns a group of products and the accumulator to the largest exponent among them,
// drops the bits that fall off, adds, and truncates the sum. The group sizes and widths are those measured by Xie et
// al., "MMA-Sim", arXiv 2511.10909.
#include "machine.h"

enum { MOST_M = 64, MOST_N = 256, MOST_K = 64, ZERO_EXPONENT = -126 };

// An operand with k as its first axis. A float is significand * 2^exponent, and an integer is its own significand.
typedef struct {
    uint64_t bits[MOST_K][MOST_N];
    float significand[MOST_K][MOST_N];
    int32_t exponent[MOST_K][MOST_N];
    bool is_special[MOST_N];  // has an infinity or a NaN
    Type type;
} Matrix;

static Matrix left, right;
static uint64_t sums[MOST_M][MOST_N];

static float power_of_two(int32_t exponent) {
    int32_t bits = MAX(exponent + 127, 0) << 23;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static void split(uint64_t bits, Type type, float *significand, int32_t *exponent, bool *is_special) {
    int width = 1 + type.exponent_bits + type.fraction_bits, all_ones = (1 << type.exponent_bits) - 1;
    uint32_t code = low_bits(bits, type.bits) >> (type.bits - width), one = 1u << type.fraction_bits;
    int32_t field = code >> type.fraction_bits & all_ones, digits = (code & (one - 1)) | (field ? one : 0);
    *is_special |= (field == all_ones) & ((type.exponent_bits != 4) | (digits == 15));  // e4m3 has only one NaN
    *significand = (code >> (width - 1) ? -digits : digits) * power_of_two(-type.fraction_bits);
    *exponent = digits ? MAX(field, 1) - all_ones / 2 : ZERO_EXPONENT;
}

static void split_all(Matrix *matrix, int depth, int width) {
    const Type type = matrix->type;
    memset(matrix->is_special, 0, width);
    for (int k = 0; k < depth; k++)
        for (int n = 0; n < width; n++)
            split(matrix->bits[k][n], type, &matrix->significand[k][n], &matrix->exponent[k][n], &matrix->is_special[n]);
}

typedef struct {
    int group;  // products that are added in one step
    int aligned_bits;  // that survive below the largest exponent
    int result_bits;  // of an fp32 result's fraction
} Adder;

static Adder adder_for(const Instruction *i) {
    bool is_hopper = machine.launch.arch >= 90;
    int group = is_hopper ? FORM->k : MIN(FORM->k, 128 / left.type.bits);
    if (left.type.bits == 8 && (HAS(wgmma) || !is_hopper)) return (Adder){group, 13, 13};
    return (Adder){group, is_hopper ? 25 : 24, 23};
}

static uint64_t truncated_f32(double x, int fraction_bits) {
    uint64_t bits;
    if (!(fabs(x) >= 0x1p-126 && fabs(x) < 0x1p128))  // rare: zero, a subnormal or an overflow
        return encode(x, F32, fabs(x) < 1 ? TOWARD_ZERO : NEAREST, false) & -(1u << (23 - fraction_bits));
    memcpy(&bits, &x, 8);
    uint32_t magnitude = (bits >> 29) - ((1023ull - 127) << 23);
    return (bits >> 63 << 31 | (magnitude & 0x7FFFFFFF)) & -(1u << (23 - fraction_bits));
}

// Adds one group of products, from k = first on, to a row of the sums.
static void add_group(int row, int width, int first, Adder adder, const Type type) {
    float significands[MOST_N];
    int32_t exponents[MOST_N], largest[MOST_N], totals[MOST_N];
    bool is_special[MOST_N];
    uint64_t *sum = sums[row];
    for (int n = 0; n < width; n++) {
        is_special[n] = left.is_special[row] | right.is_special[n];
        split(sum[n], type, &significands[n], &exponents[n], &is_special[n]);
        largest[n] = exponents[n], totals[n] = 0;
    }
    for (int k = first; k < first + adder.group; k++)
        for (int n = 0; n < width; n++) largest[n] = MAX(largest[n], left.exponent[k][row] + right.exponent[k][n]);
    for (int k = first; k < first + adder.group; k++) {
        float significand = left.significand[k][row];
        int32_t exponent = left.exponent[k][row] + adder.aligned_bits;
        for (int n = 0; n < width; n++)
            totals[n] += (int32_t)(significand * right.significand[k][n] *
                                   power_of_two(exponent + right.exponent[k][n] - largest[n]));
    }
    for (int n = 0; n < width; n++) {
        int32_t old = significands[n] * power_of_two(adder.aligned_bits + exponents[n] - largest[n]);
        uint64_t unit_bits = (uint64_t)(1023 + largest[n] - adder.aligned_bits) << 52;
        double unit;
        memcpy(&unit, &unit_bits, 8);
        double value = ((double)totals[n] + old) * unit;
        if (is_special[n]) {
            double plain = decode(sum[n], type);
            for (int k = first; k < first + adder.group; k++)
                plain += decode(left.bits[k][row], left.type) * decode(right.bits[k][n], right.type);
            if (!isfinite(plain)) {
                sum[n] = encode(plain, type, NEAREST, false);
                continue;
            }
        }
        sum[n] = type.bits == 32 ? truncated_f32(value, adder.result_bits) : encode(value, type, NEAREST, false);
    }
}

// Integers are exact, and fp64 is a chain of fused multiply-adds.
static uint64_t exact_dot(const Instruction *i, int row, int column) {
    if (left.type.exponent_bits) {
        double sum = decode(sums[row][column], F64);
        for (int k = 0; k < FORM->k; k++) sum = fma(decode(left.bits[k][row], F64), decode(right.bits[k][column], F64), sum);
        return encode(sum, F64, NEAREST, false);
    }
    int64_t sum = (int32_t)sums[row][column];
    for (int k = 0; k < FORM->k; k++) sum += extend(left.bits[k][row], left.type) * extend(right.bits[k][column], right.type);
    return HAS(satfinite) ? MAX(MIN(sum, INT32_MAX), INT32_MIN) : sum;
}

static void multiply(const Instruction *i) {
    if (!left.type.exponent_bits || left.type.bits == 64) {
        for (int row = 0; row < FORM->m; row++)
            for (int column = 0; column < FORM->n; column++) sums[row][column] = exact_dot(i, row, column);
        return;
    }
    Adder adder = adder_for(i);
    split_all(&left, FORM->k, FORM->m), split_all(&right, FORM->k, FORM->n);
    for (int row = 0; row < FORM->m; row++)
        for (int first = 0; first < FORM->k; first += adder.group) add_group(row, FORM->n, first, adder, TYPE(0));
}

// In a fragment, lane 4 * r + q holds piece q of line r. Its registers go through `halves` sets of eight lines, and
// then along k.
static void read_fragment(Warp *warp, const Instruction *i, int operand, Matrix *matrix, int first_line, int halves) {
    int bits = matrix->type.bits, packed = MAX(32 / bits, 1);
    if (LENGTH(operand) * 4 * packed != FORM->k * halves) fail(UNSUPPORTED, "a fragment of %d registers", LENGTH(operand));
    for (int n = 0; n < LENGTH(operand); n++) {
        const uint64_t *values = ITEM(operand, n);
        int line = first_line + n % halves * 8, k = n / halves * 4 * packed;
        for (int lane = 0; lane < LANES; lane++)
            for (int part = 0; part < packed; part++)
                matrix->bits[k + lane % 4 * packed + part][line + lane / 4] = values[lane] >> part * bits;
    }
}

// An accumulator's elements go through two columns, then the sets of eight rows, then the sets of eight columns.
static void move_accumulator(Warp *warp, const Instruction *i, int operand, int first_row, bool is_result) {
    int packed = TYPE(0).bits == 16 ? 2 : 1, halves = FORM->m == 8 ? 1 : 2;
    for (int n = 0; n < LENGTH(operand) * packed; n++) {
        uint64_t *values = ITEM(operand, n / packed);
        int row = first_row + n / 2 % halves * 8, column = n / 2 / halves * 8 + n % 2, shift = n % packed * 16;
        for (int lane = 0; lane < LANES; lane++) {
            uint64_t *sum = &sums[row + lane / 4][column + lane % 4 * 2];
            if (is_result) values[lane] = (shift ? values[lane] : 0) | *sum << shift;
            else *sum = values[lane] >> shift;
        }
    }
}

OP(mma) {
    if (mask != ALL_LANES) fail(FAULT, "mma needs every lane of the warp");
    if (TYPE(0).bits != TYPE(3).bits) fail(UNSUPPORTED, "an mma whose result and accumulator differ in type");
    left.type = TYPE(1), right.type = TYPE(2);
    read_fragment(warp, i, 1, &left, 0, FORM->m / 8);
    read_fragment(warp, i, 2, &right, 0, 1);
    move_accumulator(warp, i, 3, 0, false);
    multiply(i);
    move_accumulator(warp, i, 0, 0, true);
}

static int wgmma_agent(const Warp *warp) { return WGMMA_AGENT + warp->id / WARPGROUP; }

// From shared memory, through a matrix descriptor. There are 16-byte chunks along k, or if transposed along the lines.
static void read_described(Warp *warp, const Instruction *i, int operand, const Actor *actor, Matrix *matrix, int lines,
                           bool is_transposed) {
    uint64_t descriptor = OPERAND(operand)[0];
    for (int n = 0; n < WARPGROUP * LANES; n++)
        if (warp[n / LANES].registers[SLOT(operand, 0)][n % LANES] != descriptor)
            fail(FAULT, "the lanes of a warpgroup give different matrix descriptors");
    if (descriptor >> 49 & 7) fail(UNSUPPORTED, "a matrix descriptor with a base offset");
    int span = (int[]){16, 128, 64, 32}[descriptor >> 62], item = matrix->type.bits / 8, packed = CELL / item;
    uint32_t start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4;
    uint32_t stride = (descriptor >> 32 & 0x3FFF) << 4;
    bool swaps = is_transposed && span == 16;
    for (int row = 0; row < (is_transposed ? FORM->k : lines); row++) {
        for (int column = 0; column < (is_transposed ? lines : FORM->k); column += packed) {
            uint32_t bytes = column * item, offset = row % 8 * span + bytes % span;
            offset += row / 8 * (swaps ? leading : stride) + bytes / span * (swaps ? stride : leading);
            uint8_t chunk[CELL + 8] = {0};
            read_memory(actor, in_shared(swizzled(start + offset, span)), chunk, CELL, false);
            for (int n = 0; n < packed; n++)
                memcpy(is_transposed ? &matrix->bits[row][column + n] : &matrix->bits[column + n][row], chunk + n * item, 8);
        }
    }
}

// `warp` is the first of its warpgroup, and runs this for all four.
OP(wgmma) {
    // Any of the four may be the one that reads, so only what all of them know counts.
    Clock common = warp->clock;
    for (Warp *other = warp + 1; other < warp + WARPGROUP; other++) {
        for (int n = 0; n < AGENTS; n++) common.seen[n] = MIN(common.seen[n], other->clock.seen[n]);
        for (int n = 0; n < MOST_WARPS; n++) common.fenced[n] = MIN(common.fenced[n], other->clock.fenced[n]);
    }
    Actor actor = {warp, &common, wgmma_agent(warp), false, true};
    left.type = TYPE(1), right.type = TYPE(2);

    // The operands are d, a, b and whether to accumulate; for floats two signs; for 16 bits the transpositions.
    bool in_registers = LENGTH(1) > 1, may_transpose = left.type.bits == 16;
    if (!in_registers) read_described(warp, i, 1, &actor, &left, 64, may_transpose && OPERAND(6)[0]);
    read_described(warp, i, 2, &actor, &right, FORM->n, may_transpose && OPERAND(i->operands - 1)[0]);
    for (int n = 0; n < WARPGROUP; n++) {
        if (in_registers) read_fragment(warp + n, i, 1, &left, 16 * n, 2);
        if (OPERAND(3)[0] & 1) move_accumulator(warp + n, i, 0, 16 * n, false);
        else memset(sums[16 * n], 0, 16 * sizeof *sums);
    }
    if (left.type.exponent_bits && (int32_t)OPERAND(4)[0] != (int32_t)OPERAND(5)[0])
        for (int n = 0; n < FORM->k * 64; n++) left.bits[n / 64][n % 64] ^= 1ull << (left.type.bits - 1);
    multiply(i);
    for (int n = 0; n < WARPGROUP; n++) {
        move_accumulator(warp + n, i, 0, 16 * n, true);
        warp[n].last_wgmma = warp->program->time[actor.agent];
        for (int item = 0; item < LENGTH(0); item++) warp[n].written_at[SLOT(0, item)] = warp[n].last_wgmma;
    }
}

OP(wgmma_groups) {
    if (HAS(commit_group)) commit_group(warp->program, wgmma_agent(warp));
    for (int n = 0; HAS(wait_group) && n < WARPGROUP; n++) wait_for_groups(warp + n, wgmma_agent(warp), OPERAND(0)[0]);
}

// For an instruction that runs while a wgmma is in flight. If it uses the result, ptxas inserts the missing wait.
void check_accumulators(Warp *warp, const Instruction *i) {
    const int32_t *slots = machine.kernel.slots + i->start[0], count = i->start[i->operands] - i->start[0];
    if (HAS(mov) && count == 2) {  // LLVM copies accumulators in flight, and ptxas gives both names one register
        warp->written_at[slots[0]] = warp->written_at[slots[1]];
        return;
    }
    for (int n = 0; n < count && !HAS(wgmma); n++) {
        if (warp->written_at[slots[n]] > warp->clock.seen[wgmma_agent(warp)]) {
            memset(warp->written_at, 0, machine.kernel.registers * sizeof *warp->written_at);
            machine.launch.warn_of_early_use(machine.pc);
        }
    }
}
