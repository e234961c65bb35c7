// Every access to shared and global memory passes here, to be checked for bounds and races, and counted.
#include "machine.h"

static Region **regions, *last_region;
static int region_count, region_capacity;

void start_memory(void) { region_count = region_capacity = 0, last_region = NULL; }

// The caller keeps the region alive, and finds the byte counts in it afterwards.
void add_region(Region *region) {
    if (region_count == region_capacity) regions = realloc(regions, (region_capacity += 64) * sizeof *regions);
    regions[region_count++] = region;
}

static bool holds(const Region *region, uint64_t address, int size) {
    if (address < region->start) return false;
    uint64_t offset = address - region->start;
    for (uint64_t axis = 0; axis < region->axes; axis++) {
        if (offset / region->strides[axis] >= region->sizes[axis]) return false;
        offset %= region->strides[axis];
    }
    return offset < region->row && offset + size <= region->row;
}

static Region *region_of(uint64_t address, int size, const char *access) {
    if (last_region && holds(last_region, address, size)) return last_region;
    do {
        for (int n = 0; n < region_count; n++)
            if (holds(regions[n], address, size)) return last_region = regions[n];
    } while (machine.launch.find_region(address));
    fail(FAULT, "a %s of %d bytes is outside every tensor of the launch, at <address:%lu>", access, size, address);
}

static uint32_t shared_offset(uint64_t address, int size) {
    int64_t offset = (int64_t)(uint32_t)address - SHARED_START;
    if (offset < 0 || offset + size > machine.launch.shared_bytes)
        fail(FAULT, "%d bytes at offset %ld are outside the program's %d bytes of shared memory", size, offset,
             machine.launch.shared_bytes);
    return offset;
}

uint8_t *local_memory(Warp *warp, int lane, uint32_t offset, int size) {
    if ((int64_t)offset + size > machine.kernel.local_bytes) fail(FAULT, "offset %u is outside local memory", offset);
    return warp->local + (size_t)lane * machine.kernel.local_bytes + offset;
}

uint64_t generic_address(const Instruction *i, uint64_t address) {
    return HAS(shared) ? in_shared(address) : HAS(local) ? LOCAL_WINDOW | (uint32_t)address : address;
}

OP(convert_address) {
    if (HAS(to)) LANEWISE(HAS(shared) || HAS(local) ? (uint32_t)a : a);
    else LANEWISE(generic_address(i, a));
}

void check_alignment(uint64_t address, int alignment) {
    if (!(address & (alignment - 1))) return;
    if (is_shared(address) || is_local(address))
        fail(FAULT, "the %s address %u is misaligned: it must be a multiple of %d",
             is_shared(address) ? "shared" : "local", (uint32_t)address, alignment);
    fail(FAULT, "an address is misaligned: it must be a multiple of %d, and is <address:%lu>", alignment, address);
}

static uint16_t cell_bytes(uint64_t address, int size) { return ((1 << size) - 1) << address % CELL; }

// The bytes must lie within one cell, as those of an aligned access do.
void read_memory(const Actor *actor, uint64_t address, void *into, int size, bool counts) {
    if (is_shared(address)) {
        Program *program = actor->warp->program;
        uint32_t offset = shared_offset(address, size);
        check_read(actor, &program->cells[offset / CELL], cell_bytes(address, size), address, false);
        memcpy(into, program->shared + offset, size);
        return;
    }
    Region *region = region_of(address, size, "load");
    if (!region->is_constant) check_read(actor, global_cell(address), cell_bytes(address, size), address, true);
    region->loaded += counts * size;
    memcpy(into, (const void *)address, size);
}

void write_memory(const Actor *actor, uint64_t address, const void *from, int size) {
    Program *program = actor->warp->program;
    uint8_t *target = (uint8_t *)address;
    Cell *cell;
    if (is_shared(address)) {
        uint32_t offset = shared_offset(address, size);
        target = program->shared + offset, cell = &program->cells[offset / CELL];
    } else {
        Region *region = region_of(address, size, "store");
        if (region->is_constant) fail(FAULT, "a store to a kernel's parameters");
        region->stored += size, cell = global_cell(address);
    }
    uint16_t changed = 0;
    for (int n = 0; n < size; n++) changed |= (target[n] != ((const uint8_t *)from)[n]) << n;
    check_write(actor, cell, cell_bytes(address, size), changed << address % CELL, address, !is_shared(address));
    memcpy(target, from, size);
    if (changed && !is_shared(address)) note_change();
}
