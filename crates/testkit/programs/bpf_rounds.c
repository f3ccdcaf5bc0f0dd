/* Loads, runs and unloads a BPF program of two functions, round after round.
 *
 *   bpf_rounds ROUNDS MILLISECONDS [SPARE_BTF_BYTES]
 *
 * Every round has the same instructions, and so the same names, and soon an address that an earlier one had. Only
 * the lines differ: round N, in which this thread is called round-N, has `outer` at lines N01 to N04 of rounds.bpf.c
 * and `inner` at N11 to N13. Each load prints a line. With no milliseconds, a round lasts until the process is killed.
 * The exit code is 77 if BPF is not allowed. */
#include <linux/bpf.h>
#include <linux/btf.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define ADDRESS(pointer) ((uintptr_t)(pointer))

enum { INNER = 9 };

static const struct bpf_insn code[] = {
	{ BPF_ALU64 | BPF_MOV | BPF_K, 6, 0, 0, 0 },
	{ BPF_LDX | BPF_MEM | BPF_W, 0, 1, 0, 0 },
	{ BPF_ALU | BPF_MOV | BPF_X, 1, 0, 0, 0 },
	{ BPF_JMP | BPF_CALL, 0, BPF_PSEUDO_CALL, 0, INNER - 4 },
	{ BPF_ALU | BPF_DIV | BPF_K, 0, 0, 0, 3 },
	{ BPF_ALU64 | BPF_ADD | BPF_K, 6, 0, 0, 1 },
	{ BPF_JMP | BPF_JLT | BPF_K, 6, 0, -5, 200 },
	{ BPF_ALU64 | BPF_MOV | BPF_K, 0, 0, 0, 0 },
	{ BPF_JMP | BPF_EXIT, 0, 0, 0, 0 },
	[INNER] = { BPF_ALU | BPF_MOV | BPF_X, 0, 1, 0, 0 },
	{ BPF_ALU | BPF_MUL | BPF_K, 0, 0, 0, 48271 },
	{ BPF_ALU | BPF_MOD | BPF_K, 0, 0, 0, 2147483647 },
	{ BPF_JMP | BPF_EXIT, 0, 0, 0, 0 },
};

static const struct { unsigned instruction, line; const char *text; } source[] = {
	{ 0, 1, "\tunsigned seed = skb->len, turn = 0;" },
	{ 2, 2, "\tdo seed = inner(seed) / 3;" },
	{ 5, 3, "\twhile (++turn < 200);" },
	{ 7, 4, "\treturn 0;" },
	{ INNER, 11, "\tseed *= 48271;" },
	{ INNER + 2, 12, "\tseed %= 2147483647;" },
	{ INNER + 3, 13, "\treturn seed;" },
};

static char strings[1 << 20];
static unsigned strings_size;

static unsigned intern(const char *text)
{
	unsigned offset = strings_size;

	strings_size = stpcpy(strings + offset, text) + 1 - strings;
	return offset;
}

static int request(int command, union bpf_attr *attr)
{
	int result = syscall(SYS_bpf, command, attr, sizeof(*attr));

	if (result < 0) {
		perror("bpf");
		exit(command == BPF_BTF_LOAD ? 77 : 1);
	}
	return result;
}

static int load_types(unsigned spare)
{
	static char blob[2 * sizeof(strings)];
	static union bpf_attr attr;
	const uint32_t types[] = {
		/* 1 */ intern("unsigned"), BTF_KIND_INT << 24, 4, 32,
		/* 2 */ 0, BTF_KIND_FUNC_PROTO << 24 | 1, 1, intern("seed"), 1,
		/* 3 */ intern("inner"), BTF_KIND_FUNC << 24, 2,
		/* 4 */ 0, BTF_KIND_PTR << 24, 0,
		/* 5 */ 0, BTF_KIND_FUNC_PROTO << 24 | 1, 1, intern("skb"), 4,
		/* 6 */ intern("outer"), BTF_KIND_FUNC << 24, 5,
	};
	unsigned size = strings_size + spare % sizeof(strings) / 4 * 4;
	struct btf_header header = { BTF_MAGIC, BTF_VERSION, 0, sizeof(header), 0, sizeof(types), sizeof(types), size };

	memcpy(blob, &header, sizeof(header));
	memcpy(blob + sizeof(header), types, sizeof(types));
	memcpy(blob + sizeof(header) + sizeof(types), strings, strings_size);
	attr.btf = ADDRESS(blob);
	attr.btf_size = sizeof(header) + sizeof(types) + size;
	return request(BPF_BTF_LOAD, &attr);
}

static int load(int types, const struct bpf_line_info *lines)
{
	static const struct bpf_func_info functions[] = { { 0, 6 }, { INNER, 3 } };
	static union bpf_attr attr;

	attr.prog_type = BPF_PROG_TYPE_SOCKET_FILTER;
	attr.license = ADDRESS("MIT");
	attr.insns = ADDRESS(code);
	attr.insn_cnt = COUNT(code);
	attr.prog_btf_fd = types;
	attr.func_info = ADDRESS(functions);
	attr.func_info_cnt = COUNT(functions);
	attr.func_info_rec_size = sizeof(*functions);
	attr.line_info = ADDRESS(lines);
	attr.line_info_cnt = COUNT(source);
	attr.line_info_rec_size = sizeof(*lines);
	return request(BPF_PROG_LOAD, &attr);
}

static double busy_milliseconds(void)
{
	return clock() * 1000.0 / CLOCKS_PER_SEC;
}

static void run(int program, double milliseconds)
{
	static char packet[64];
	static union bpf_attr attr;
	double end = busy_milliseconds() + milliseconds;

	attr.test.prog_fd = program;
	attr.test.data_in = ADDRESS(packet);
	attr.test.data_size_in = sizeof(packet);
	attr.test.repeat = 100;
	do
		request(BPF_PROG_TEST_RUN, &attr);
	while (milliseconds == 0 || busy_milliseconds() < end);
}

int main(int argc, char **argv)
{
	struct bpf_line_info lines[COUNT(source)];
	unsigned file = (intern(""), intern("rounds.bpf.c"));
	int types;

	if (argc < 3)
		return 2;
	for (unsigned i = 0; i < COUNT(source); i++)
		lines[i] = (struct bpf_line_info){ source[i].instruction, file, intern(source[i].text) };
	types = load_types(argc > 3 ? atoi(argv[3]) : 0);
	for (int round = 1; round <= atoi(argv[1]); round++) {
		char name[32];
		int program;

		for (unsigned i = 0; i < COUNT(source); i++)
			lines[i].line_col = (100 * round + source[i].line) << 10;
		sprintf(name, "round-%d", round);
		prctl(PR_SET_NAME, name);
		program = load(types, lines);
		fprintf(stderr, "%s\n", name);
		run(program, atof(argv[2]));
		close(program);
	}
	return 0;
}
