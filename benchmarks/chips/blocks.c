// A plugin for QEMU 7.2 that counts how often each block of instructions follows each other one.
//
// The guest marks its sections with the system call getppid, whose unused argument is the number of
// the section that starts, or -1 for none. Each section ends up in the file $BLOCK_COUNTS as
//
//     block NUMBER WORD...               a block's instructions, the first time that it is named
//     edge SECTION COUNT NUMBER...       the blocks that once led up to the edge, and then its own
//
// The guest must have one thread.
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Debian has no package with QEMU's header.
struct qemu_plugin_tb;
struct qemu_plugin_insn;
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, void *callback);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t plugin, void *callback);
void qemu_plugin_register_vcpu_tb_exec_cb(struct qemu_plugin_tb *, void *callback, int flags, void *);
size_t qemu_plugin_tb_n_insns(const struct qemu_plugin_tb *);
struct qemu_plugin_insn *qemu_plugin_tb_get_insn(const struct qemu_plugin_tb *, size_t);
const void *qemu_plugin_insn_data(const struct qemu_plugin_insn *);
int qemu_plugin_version = 1;

enum { GETPPID = 173, HISTORY = 64 };

struct block {
    struct edge *arrivals;
    bool is_written;
    unsigned number, length;
    uint32_t words[];
};

struct edge {
    struct block *from;
    struct edge *next_arrival, *next;
    uint64_t count;
    struct block *history[HISTORY];  // It ends with the block that the edge leads to.
};

static FILE *output;
static int section = -1;
static struct edge *edges;
static struct block *recent[HISTORY];
static uint64_t executed;

static struct edge *edge_between(struct block *from, struct block *to) {
    for (struct edge *edge = to->arrivals; edge; edge = edge->next_arrival)
        if (edge->from == from) return edge;
    struct edge *edge = calloc(1, sizeof *edge);
    *edge = (struct edge){.from = from, .next_arrival = to->arrivals, .next = edges};
    return to->arrivals = edges = edge;
}

static void on_execution(unsigned core, struct block *block) {
    if (section < 0) return;
    struct edge *edge = edge_between(recent[executed % HISTORY], block);
    recent[++executed % HISTORY] = block;
    // Each passage is equally likely to be the one whose history is kept.
    if (random() % ++edge->count == 0)
        for (int n = 0; n < HISTORY; n++) edge->history[n] = recent[(executed + 1 + n) % HISTORY];
}

static void on_translation(uint64_t plugin, struct qemu_plugin_tb *translated) {
    static unsigned blocks;
    size_t length = qemu_plugin_tb_n_insns(translated);
    struct block *block = calloc(1, sizeof *block + length * sizeof *block->words);
    block->number = blocks++;
    block->length = length;
    for (size_t n = 0; n < length; n++)
        memcpy(block->words + n, qemu_plugin_insn_data(qemu_plugin_tb_get_insn(translated, n)), 4);
    qemu_plugin_register_vcpu_tb_exec_cb(translated, on_execution, 0, block);
}

static void write_block(struct block *block) {
    if (!block || block->is_written) return;
    block->is_written = true;
    fprintf(output, "block %u", block->number);
    for (unsigned n = 0; n < block->length; n++) fprintf(output, " %u", block->words[n]);
    fputc('\n', output);
}

static void on_system_call(uint64_t plugin, unsigned core, int64_t number, uint64_t argument) {
    if (number != GETPPID) return;
    while (edges) {
        struct edge *edge = edges;
        for (int n = 0; n < HISTORY; n++) write_block(edge->history[n]);
        fprintf(output, "edge %d %lu", section, edge->count);
        for (int n = 0; n < HISTORY; n++)
            if (edge->history[n]) fprintf(output, " %u", edge->history[n]->number);
        fputc('\n', output);
        edge->history[HISTORY - 1]->arrivals = NULL;
        edges = edge->next;
        free(edge);
    }
    fflush(output);
    memset(recent, 0, sizeof recent);
    srandom(1);  // A kernel's figure then does not depend on the kernels before it.
    section = (int)argument;
}

int qemu_plugin_install(uint64_t plugin, const void *system, int count, char **arguments) {
    output = fopen(getenv("BLOCK_COUNTS"), "w");
    qemu_plugin_register_vcpu_tb_trans_cb(plugin, on_translation);
    qemu_plugin_register_vcpu_syscall_cb(plugin, on_system_call);
    return output == NULL;
}
