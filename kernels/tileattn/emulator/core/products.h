// One matrix product of a tensor core, apart from where its operands come from.
#pragma once

#include "machine.h"

// The padding keeps the rows out of one another's way in the host's cache.
enum { MOST_M = 64, MOST_N = 256 + 8, MOST_K = 32 };

// An operand with k as its first axis.
typedef struct {
    Type type;
    uint64_t bits[MOST_K][MOST_N];
} Matrix;

extern Matrix left, right;
extern uint64_t sums[MOST_M][MOST_N];

void multiply(const Instruction *i);  // adds the product of left and right to sums
