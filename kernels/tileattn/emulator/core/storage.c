// The emulator's own memory. It lives until the launch ends, so an error can jump out from anywhere.
#include "machine.h"

enum { CHUNK_BYTES = 1 << 20, ALIGNMENT = 64 };

static struct Chunk {
    struct Chunk *previous;
} *last_chunk;
static uint8_t *room;
static size_t room_bytes;

static uint8_t *new_chunk(size_t bytes) {
    struct Chunk *chunk = calloc(1, bytes + 2 * ALIGNMENT);
    if (!chunk) stop(OUT_OF_MEMORY);
    chunk->previous = last_chunk;
    last_chunk = chunk;
    return (uint8_t *)(((uintptr_t)(chunk + 1) + ALIGNMENT) & -ALIGNMENT);
}

void *allocate(size_t bytes) {
    bytes = (bytes + ALIGNMENT) & -ALIGNMENT;
    if (bytes > CHUNK_BYTES / 8) return new_chunk(bytes);
    if (bytes > room_bytes) room = new_chunk(room_bytes = CHUNK_BYTES);
    room += bytes, room_bytes -= bytes;
    return room - bytes;
}

void free_all(void) {
    while (last_chunk) {
        struct Chunk *previous = last_chunk->previous;
        free(last_chunk);
        last_chunk = previous;
    }
    room_bytes = 0;
}

void **table_entry(Table *table, uint64_t key, uint64_t subkey) {
    if (2 * table->count >= table->capacity) {
        Table old = *table;
        *table = (Table){.capacity = MAX(4 * old.capacity, 256)};
        table->entries = allocate(table->capacity * sizeof *table->entries);
        for (struct Entry *entry = old.entries; old.capacity--; entry++)
            if (entry->key) *table_entry(table, entry->key, entry->subkey) = entry->value;
    }
    for (uint64_t place = (key + (subkey << 24)) * 0x9E3779B97F4A7C15 >> 32;; place++) {
        struct Entry *entry = &table->entries[place & (table->capacity - 1)];
        if (!entry->key) entry->key = key, entry->subkey = subkey, table->count++;
        if (entry->key == key && entry->subkey == subkey) return &entry->value;
    }
}
