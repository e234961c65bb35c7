// The state of one launch, and what every instruction is written in terms of. abi.py mirrors the first section.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint32_t Mask;  // a bit for each lane of a warp
typedef struct Warp Warp;
typedef struct Program Program;
typedef struct Instruction Instruction;

enum { LANES = 32, MOST_WARPS = 32, WARPGROUP = 4, MOST_OPERANDS = 9, MOST_AXES = 8, MOST_MODIFIERS = 160 };
#define ALL_LANES ((Mask)-1)

// ---- What Python hands over ----

// The parts of an instruction's name that change what it does. "shared::cta" counts as "shared".
// clang-format off
#define MODIFIERS(X) \
    X(add) X(sub) X(mul) X(fma) X(mad) X(div) X(min) X(max) X(and) X(or) X(xor) X(inc) X(dec) X(exch) X(cas) X(neg) \
    X(rcp) X(sqrt) X(rsqrt) X(ex2) X(lg2) X(sin) X(cos) X(tanh) X(addc) X(subc) X(madc) X(cc) X(lo) X(hi) X(wide) \
    X(rz) X(rm) X(rp) X(rna) X(rni) X(rzi) X(rmi) X(rpi) X(ftz) X(sat) X(satfinite) X(relu) X(NaN) X(xorsign) \
    X(eq) X(ne) X(lt) X(le) X(gt) X(ge) X(ls) X(hs) X(equ) X(neu) X(ltu) X(leu) X(gtu) X(geu) X(num) X(nan) \
    X(l) X(wrap) X(shiftamt) X(up) X(down) X(bfly) X(all) X(any) X(ballot) X(popc) X(mov) X(to) X(atom) X(red) \
    X(global) X(shared) X(local) X(param) X(const) X(volatile) X(relaxed) X(acquire) X(release) X(cta) X(trans) \
    X(arrive) X(arrive_drop) X(expect_tx) X(noinc) X(test_wait) X(bulk) X(bulk_group) X(reduce) X(read) X(wgmma) \
    X(commit_group) X(wait_group) X(wait_all) X(global_address) X(rank) X(box_dim) X(global_dim) X(global_stride) \
    X(element_stride) X(elemtype) X(interleave_layout) X(swizzle_mode) X(fill_mode) X(cache_hint) \
    X(finite) X(infinite) X(number) X(notanumber) X(normal)
// clang-format on
#define AS_ENUMERATOR(name) MODIFIER_##name,
enum { MODIFIERS(AS_ENUMERATOR) MODIFIER_COUNT };
_Static_assert((int)MODIFIER_COUNT <= MOST_MODIFIERS, "a Form has no room for so many modifiers");

typedef struct {
    uint8_t bits, count;  // a packed type such as f16x2 has a count of 2
    uint8_t is_signed;
    uint8_t exponent_bits, fraction_bits;  // 0 for an integer
} Type;

// Which lanes must reach an instruction before it runs. MEMBERS are those of the mask in its last operand.
typedef enum { ALONE, MEMBERS, WHOLE_WARP, WHOLE_WARPGROUP } Together;

// An instruction's name, such as add.rn.f32, decoded.
typedef struct {
    void (*run)(Warp *, const Instruction *, Mask);
    int32_t together, jumps;
    int32_t m, n, k;  // of a matrix product
    Type types[4];
    bool has[MOST_MODIFIERS];
} Form;

// Every operand is a list of registers: constants and labels get registers of their own, and an address is a base
// and an offset. Operand n is kernel.slots[start[n]] up to kernel.slots[start[n + 1]].
struct Instruction {
    int32_t form, guard, guard_is_negated, operands;  // the guard is a register, or -1
    int32_t start[MOST_OPERANDS + 1];
};

// The first registers. The constants of the kernel follow them.
enum { SINK, CARRY, TID_X, LANE_ID, WARP_ID, NTID_X, CTAID_X, NCTAID_X = CTAID_X + 3, SM_ID = NCTAID_X + 3, SM_COUNT };

typedef struct {
    const Form *forms;
    const Instruction *code;
    const int32_t *slots;
    const uint64_t *initial;  // each register's first value
    int32_t registers, entry, local_bytes, thread_registers;
} Kernel;

typedef struct {
    int32_t grid[3], warps, shared_bytes, arch, sm_count;
    int32_t resident;  // how many programs the card holds at once
    int32_t schedule;
    bool (*find_region)(uint64_t address);  // may add a region for an address that none holds
    void (*print)(const char *format, const void *arguments);
    void (*warn_of_early_use)(int32_t pc);
} Launch;

// Global memory that the kernel may touch: rows of adjacent bytes, along axes that go from the outermost in.
typedef struct {
    uint64_t start, row, axes, strides[MOST_AXES], sizes[MOST_AXES];
    uint64_t is_constant;
    uint64_t loaded, stored;
} Region;

typedef enum { FINISHED, RUNNING, FAULT, HAZARD, DEADLOCK, UNSUPPORTED, OUT_OF_MEMORY } Status;

// ---- Ordering: see ordering.c ----

// An agent makes accesses, and has a clock. Each warp is one, and so is each queue of asynchronous work.
enum {
    WARP_AGENT = 0,
    COPY_AGENT = MOST_WARPS,  // a warp's cp.async
    BULK_READ_AGENT = 2 * MOST_WARPS,  // a warp's TMA stores, as they read shared memory
    BULK_WRITE_AGENT = 3 * MOST_WARPS,  // the same, as they write global memory
    WGMMA_AGENT = 4 * MOST_WARPS,  // a warpgroup's wgmma
    MBARRIER_AGENT = WGMMA_AGENT + MOST_WARPS / WARPGROUP,  // the TMA loads that signal one mbarrier
    AGENTS = 256,
    MOST_GROUPS = 64,  // of asynchronous work that a wait may leave pending
};

typedef struct History History;

// What is known to have happened.
typedef struct {
    uint32_t seen[AGENTS];  // the latest time of each agent of this program
    uint32_t fenced[MOST_WARPS];  // how much of each warp's work a fence.proxy.async has shown to TMA and wgmma
    History *history;  // what atomics have told
} Clock;

typedef struct {
    uint32_t count, times[MOST_GROUPS];
} Commits;

typedef struct {
    uint32_t time;
    int32_t pc;
} Stamp;

// Who makes an access. Asynchronous work is issued by a warp, and made by another agent.
typedef struct {
    Warp *warp;
    const Clock *clock;
    int agent;
    bool is_atomic, through_proxy;
} Actor;

// The accesses to 16 aligned bytes that a later one could race with: a list for each kind. See races.c.
enum { CELL = 16 };
typedef struct {
    uint32_t lists[4];
} Cell;

// ---- Programs and warps ----

typedef uint64_t Register[LANES];  // the bits above a value's type mean nothing

struct Warp {
    Program *program;
    int id;
    Mask alive;
    int32_t pc[LANES];
    Register *registers;
    uint8_t *local;  // each lane's local variables and call arguments
    Clock clock;
    History *read_relaxed, *fenced_release;  // for a later fence to acquire, and for a later relaxed store to publish
    enum { AWAKE, ASLEEP, WOKEN } at_barrier;
    int register_limit;
    uint32_t *written_at, last_wgmma;  // for each register, the time of the wgmma that writes it
    uint64_t recent_addresses[64];
};

typedef struct {
    Mask arrived, sleeping;  // a bit for each warp
    int threads;  // 0 stands for all that have not exited
    Clock clock;
} Barrier;

typedef struct {
    uint32_t address;
    bool is_live;
    int64_t phase, count, pending, bytes;
    Clock gathering, completed;  // what the open phase and the one before it tell their waiters
    Stamp waits[MOST_WARPS];  // those that saw the last phase complete
} MBarrier;

struct Program {
    int64_t id;
    Warp *warps;
    int running_warps, spare_registers;
    int repeated_polls, last_poll;  // of global memory: how many, and the instruction
    uint8_t *shared;
    Cell *cells;
    uint32_t time[AGENTS];
    Commits commits[MBARRIER_AGENT];
    Stamp last_issued[AGENTS];  // of TMA loads and stores, which must not outlive the program
    Barrier barriers[16];
    MBarrier *mbarriers[AGENTS - MBARRIER_AGENT];
    int mbarrier_count;
    Program *next_unused;
};

// One launch runs at a time.
extern struct Machine {
    Kernel kernel;
    Launch launch;
    int64_t programs;
    Warp *warp;  // with pc, what is running now
    int32_t pc;
    bool is_blocked, is_explaining;
    uint64_t events;  // instructions, and arrivals that left a warp waiting
    uint64_t instructions, last_progress;
} machine;

// ---- Writing instructions ----

#define OP(name) void op_##name(Warp *warp, const Instruction *i, Mask mask)
#define FORM (&machine.kernel.forms[i->form])
#define HAS(modifier) (FORM->has[MODIFIER_##modifier])
#define TYPE(n) (FORM->types[n])
#define LENGTH(n) (i->start[(n) + 1] - i->start[n])
#define SLOT(n, item) (machine.kernel.slots[i->start[n] + (item)])
#define ITEM(n, item) (warp->registers[SLOT(n, item)])
#define OPERAND(n) ITEM(n, 0)
#define ADDRESS(n, lane) (ITEM(n, 0)[lane] + ITEM(n, 1)[lane])
#define FIRST_LANE __builtin_ctz(mask)
#define FOR_BITS(bit, bits) \
    for (uint32_t left_ = (bits), bit; left_ && (bit = __builtin_ctz(left_), 1); left_ &= left_ - 1)
#define FOR_LANES FOR_BITS(lane, mask)

// Sets operand 0 in each active lane, from a, b, c and e: the operands after it. The first loop vectorises.
#define LANEWISE(expression)                                                                                   \
    do {                                                                                                       \
        uint64_t *d_ = OPERAND(0), *in_[4];                                                                    \
        for (int n_ = 0; n_ < 4; n_++) in_[n_] = OPERAND(n_ + 1 < i->operands ? n_ + 1 : 0);                   \
        if (mask == ALL_LANES)                                                                                 \
            _Pragma("GCC ivdep") _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) IN_LANE(expression) \
        else                                                                                                   \
            FOR_LANES IN_LANE(expression)                                                                      \
    } while (0)
#define IN_LANE(expression)                                                                                    \
    {                                                                                                          \
        __attribute__((unused)) uint64_t a = in_[0][lane], b = in_[1][lane], c = in_[2][lane], e = in_[3][lane]; \
        d_[lane] = (expression);                                                                               \
    }

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

static inline uint64_t low_bits(uint64_t x, int bits) { return x & (~0ull >> (64 - bits)); }

// An integer of this type, as 64 bits.
static inline uint64_t extend(uint64_t x, Type type) {
    int unused = 64 - type.bits;
    return type.is_signed ? (uint64_t)((int64_t)(x << unused) >> unused) : x << unused >> unused;
}

static inline bool is_less(uint64_t a, uint64_t b, Type type) {
    return type.is_signed ? (int64_t)extend(a, type) < (int64_t)extend(b, type) : extend(a, type) < extend(b, type);
}

// ---- report.c ----

// In a message, Python replaces <instruction:N> with the PTX of instruction N, <pc:N> with its lines of source, and
// <address:N> with a place in a tensor.
#define PRINTF(place) __attribute__((format(printf, place, place + 1)))
PRINTF(1) void explain(const char *format, ...);
PRINTF(2) _Noreturn void fail(Status status, const char *format, ...);
_Noreturn void stop(Status status);
const char *program_name(int64_t id);
const char *agent_name(int agent);

// Leaves the instruction, to be tried again. The words say what for, should it come to a deadlock.
#define WAIT_FOR(...)                                    \
    do {                                                 \
        machine.is_blocked = true;                       \
        if (machine.is_explaining) explain(__VA_ARGS__); \
        return;                                          \
    } while (0)

// ---- storage.c ----

typedef struct {
    struct Entry {
        uint64_t key, subkey;
        void *value;
    } *entries;
    uint64_t capacity, count;
} Table;

void *allocate(size_t bytes);  // zeroed, and freed when the launch ends
void free_all(void);
void **table_entry(Table *table, uint64_t key, uint64_t subkey);  // the key must not be 0

// ---- floats.c ----

typedef enum { NEAREST, TOWARD_ZERO, DOWNWARD, UPWARD, NEAREST_AWAY } Rounding;

static const Type F16 = {16, 1, 1, 5, 10}, BF16 = {16, 1, 1, 8, 7}, TF32 = {32, 1, 1, 8, 10}, F32 = {32, 1, 1, 8, 23},
                  F64 = {64, 1, 1, 11, 52};

double decode(uint64_t bits, Type type);
uint64_t encode(double x, Type type, Rounding rounding, bool saturate);
uint64_t add_floats(uint64_t a, uint64_t b, Type type, bool flush);
uint64_t pick_float(uint64_t a, uint64_t b, Type type, bool larger);

// ---- ordering.c ----

void start_ordering(void);
void end_program_ordering(const Program *program);
void join(Clock *clock, const Clock *other);
void release(Warp *warp, Clock *into);
void check_finished(const Program *program, int agent, const Clock *clock, const char *event);
void commit_group(Program *program, int agent);
void wait_for_groups(Warp *warp, int agent, uint64_t pending);
bool happened_before(const Clock *clock, const Program *observer, int64_t program, int agent, uint32_t time);
bool ended_unheard(int64_t program);
History *snapshot(Warp *warp);
void acquire_from(Warp *warp, uint64_t address, bool within_program, bool acquires);
void publish(Warp *warp, uint64_t address, bool within_program, History *history, bool continues);

// ---- races.c ----

void start_races(void);
Cell *global_cell(uint64_t address);
void forget_cells(Cell *cells, int count);
void check_read(const Actor *actor, Cell *cell, uint16_t bytes, uint64_t address, bool is_global);
void check_write(const Actor *actor, Cell *cell, uint16_t bytes, uint16_t changed, uint64_t address, bool is_global);

// ---- memory.c ----

// A generic address in one of these windows is one of shared or local memory. Any other is the host's own.
#define SHARED_WINDOW 0xA000000000000000ull
#define LOCAL_WINDOW 0xB000000000000000ull
enum { SHARED_START = 1024 };  // where a card puts dynamic shared memory

void start_memory(void);
uint64_t generic_address(const Instruction *i, uint64_t address);
uint8_t *local_memory(Warp *warp, int lane, uint32_t offset, int size);
void check_alignment(uint64_t address, int alignment);
void read_memory(const Actor *actor, uint64_t address, void *into, int size, bool counts);
void write_memory(const Actor *actor, uint64_t address, const void *from, int size);
void note_progress(Program *program);

static inline uint64_t in_shared(uint64_t address) { return SHARED_WINDOW | (uint32_t)address; }
static inline bool is_shared(uint64_t address) { return address >> 32 == SHARED_WINDOW >> 32; }
static inline bool is_local(uint64_t address) { return address >> 32 == LOCAL_WINDOW >> 32; }
static inline Actor plain_actor(Warp *warp) { return (Actor){warp, &warp->clock, WARP_AGENT + warp->id, false, false}; }

// Where TMA and wgmma put a 16-byte chunk: its place in a span of 32, 64 or 128 bytes is mixed with higher bits.
static inline uint32_t swizzled(uint32_t address, int span) { return address ^ (address >> 7 & (span / 16 - 1)) << 4; }

// ---- transfers.c, barriers.c, mbarriers.c, tensor_cores.c ----

uint64_t combine(const Instruction *i, Type type, uint64_t old, uint64_t operand, bool flush);
void settle_barriers(Program *program);
int mbarrier_agent(Warp *warp, uint64_t address);
void deliver(Warp *warp, int agent, int64_t bytes);
void check_accumulators(Warp *warp, const Instruction *i);
