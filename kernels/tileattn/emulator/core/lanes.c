// Instructions that pass values among the lanes of a warp. Their last operand is the mask of those that take part.
#include "machine.h"

static Mask members_of(Warp *warp, const Instruction *i, int lane) {
    Mask members = OPERAND(i->operands - 1)[lane];
    if (!(members >> lane & 1)) fail(FAULT, "lane %d is not in its own member mask %#x", lane, members);
    return members & warp->alive;
}

OP(shfl) {
    Register values;
    memcpy(values, OPERAND(1), sizeof values);
    FOR_LANES {
        int own = lane, step = OPERAND(2)[lane] & 31, limits = OPERAND(3)[lane], segment = limits >> 8 & 31;
        int edge = (own & segment) | (limits & 31 & ~segment);
        int other = HAS(bfly)   ? own ^ step
                    : HAS(up)   ? own - step
                    : HAS(down) ? own + step
                                : (own & segment) | (step & ~segment);
        bool in_range = HAS(up) ? other >= edge : other <= edge;
        other = in_range ? other : own;
        OPERAND(0)[lane] = (members_of(warp, i, lane) & mask) >> other & 1 ? values[other] : ~0ull;  // else undefined
        if (LENGTH(0) > 1) ITEM(0, 1)[lane] = in_range;
    }
}

OP(redux) {
    Register results;
    FOR_LANES {
        Mask members = members_of(warp, i, lane) & mask;
        int first = __builtin_ctz(members);
        results[lane] = first < (int)lane ? results[first] : OPERAND(1)[lane];
        FOR_BITS(other, first == (int)lane ? members & (members - 1) : 0)
            results[lane] = combine(i, TYPE(0), results[lane], OPERAND(1)[other], false);
    }
    FOR_LANES OPERAND(0)[lane] = results[lane];
}

OP(vote) {
    Mask ayes = 0;
    FOR_LANES ayes |= (OPERAND(1)[lane] & 1) << lane;
    FOR_LANES {
        Mask members = members_of(warp, i, lane) & mask, own = ayes & members;
        OPERAND(0)[lane] = HAS(ballot) ? own : HAS(any) ? own != 0 : own == members || (!HAS(all) && !own);
    }
}

OP(elect) {
    FOR_LANES {
        uint32_t leader = __builtin_ctz(members_of(warp, i, lane));
        OPERAND(0)[lane] = leader, ITEM(0, 1)[lane] = leader == lane;
    }
}

OP(activemask) { FOR_LANES OPERAND(0)[lane] = mask; }
