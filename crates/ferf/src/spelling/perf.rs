//! The commands and flags that perf 7.3 has, whether or not ferf has them.

/// The commands under a command. The empty one is perf itself.
const COMMANDS: &[(&str, &str)] = &[
    (
        "",
        "annotate archive bench buildid-cache buildid-list c2c check config daemon data diff evlist ftrace \
         help inject iostat kallsyms kmem kvm kwork list lock mem probe record report sched script stat \
         test timechart top trace version",
    ),
    ("sched", "latency map record replay script stats timehist"),
    ("script", "record report"),
];

/// Each command's flags, as `NAME`, `LETTER:NAME` or `LETTER:`.
const FLAGS: &[(&str, &str)] = &[
    (
        "",
        "v:version p:paginate no-pager exec-path html-path debugfs-dir buildid-dir list-cmds \
         list-opts debug debug-file",
    ),
    ("archive", "all unpack"),
    (
        "annotate",
        "C:cpu d:dsos D:dump-raw-trace f:force i:input k:vmlinux l:print-line M:disassembler-style \
         m:modules n:show-nr-samples P:full-paths q:quiet s:symbol v:verbose addr2line asm-raw \
         code-with-type data-type demangle demangle-kernel group ignore-vmlinux insn-stat itrace objdump \
         percent-limit percent-type prefix prefix-strip show-total-period skip-empty skip-missing source \
         stdio stdio-color stdio2 symfs tui type-stat",
    ),
    (
        "buildid-cache",
        "a:add f:force k:kcore l:list M:missing p:purge P:purge-all r:remove u:update v:verbose \
         debuginfod target-ns",
    ),
    ("buildid-list", "f:force H:with-hits i:input k:kernel m:kernel-maps v:verbose"),
    ("evlist", "f:force F:freq g:group i:input v:verbose trace-fields"),
    (
        "inject",
        "b:build-ids B:mmap2-buildids f:force i:input j:jit k:vmlinux o:output s:sched-stat v:verbose \
         aslr buildid-all convert-callchain guest-data guestmount ignore-vmlinux itrace kallsyms \
         known-build-ids mmap2-buildid-all strip unwind-style vm-time-correlation",
    ),
    ("list", "d:desc j:json o:output v:long-desc debug deprecated details unit raw-dump cputype"),
    (
        "probe",
        "a:add D:definition d:del f:force F:funcs k:vmlinux L:line l:list m:module n:dry-run q:quiet \
         s:source V:vars v:verbose x:exec bootconfig cache demangle demangle-kernel externs filter \
         max-probes no-inlines range symfs target-ns",
    ),
    (
        "record",
        "a:all-cpus b:branch-any B:no-buildid c:count C:cpu d:data D:delay e:event F:freq g: G:cgroup \
         I:intr-regs i:no-inherit j:branch-filter k:clockid m:mmap-pages N:no-buildid-cache n:no-samples \
         o:output P:period p:pid q:quiet R:raw-samples r:realtime S:snapshot s:stat t:tid T:timestamp \
         u:uid v:verbose W:weight z:compression-level affinity aio all-cgroups all-kernel all-user \
         aux-sample buildid-all buildid-mmap call-graph code-page-size control data-mmap data-page-size \
         debuginfod dry-run exclude-perf filter kcore kernel-callchains latency max-size mmap-flush \
         namespaces no-bpf-event no-buffering num-thread-synthesize off-cpu off-cpu-thresh overwrite \
         per-thread phys-data proc-map-timeout running-time sample-cpu sample-identifier sample-mem-info \
         setup-filter strict-freq switch-events switch-max-files switch-output switch-output-event synth \
         tail-synthesize threads timestamp-boundary timestamp-filename transaction user-callchains \
         user-regs vmlinux",
    ),
    (
        "report",
        "b:branch-stack c:comms C:cpu d:dsos D:dump-raw-trace F:fields f:force g:call-graph G:inverted \
         H:hierarchy i:input I:show-info k:vmlinux M:disassembler-style m:modules n:show-nr-samples \
         p:parent q:quiet s:sort S:symbols t:field-separator T:threads U:hide-unresolved v:verbose \
         w:column-widths x:exclude-other addr2line addr2line-style asm-raw branch-history children \
         demangle demangle-kernel disable-order full-source-path group group-sort-idx header header-only \
         ignore-callees ignore-vmlinux inline itrace kallsyms latency max-stack mem-mode mmaps ns objdump \
         parallelism percent-limit percent-type percentage pid prefix prefix-strip pretty raw-trace \
         samples show-cpu-utilization show-on-off-events show-ref-call-graph show-total-period skip-empty \
         socket-filter source stats stdio stdio-color stitch-lbr switch-off switch-on symbol-filter symfs \
         tasks tid time time-quantum total-cycles tui unwind-style showcpuutilization",
    ),
    ("sched", "D:dump-raw-trace f:force i:input v:verbose"),
    (
        "sched latency",
        "C:CPU D:dump-raw-trace f:force H:histogram i:input p:pids s:sort v:verbose hist-mode time",
    ),
    (
        "sched timehist",
        "C:cpu D:dump-raw-trace f:force g:call-graph I:idle-hist i:input k:vmlinux M:migrations n:next \
         p:pid P:pre-migrations s:summary S:with-summary t:tid V:cpu-visual v:verbose w:wakeups kallsyms \
         max-stack prio show-prio state symfs time",
    ),
    (
        "script",
        "a:all-cpus c:comms C:cpu d:debug-mode D:dump-raw-trace F:fields f:force g:gen-script \
         G:hide-call-graph i:input I:show-info k:vmlinux L:Latency l:list s:script S:symbols v:verbose \
         addr-range addr2line call-ret-trace call-trace deltatime demangle demangle-kernel dlarg dlfilter \
         dsos dump-unsorted-raw-trace full-source-path graph-function guest-code guestkallsyms \
         guestmodules guestmount guestvmlinux header header-only inline insn-trace itrace kallsyms \
         list-dlfilters max-blocks max-stack merge-callchains ns per-event-dump pid reltime \
         show-bpf-events show-cgroup-events show-kernel-path show-lost-events show-mmap-events \
         show-namespace-events show-on-off-events show-round-events show-switch-events show-task-events \
         show-text-poke-events stitch-lbr stop-bt switch-off switch-on symfs tid time unwind-style xed",
    ),
    (
        "stat",
        "a:all-cpus A:no-aggr B:big-num C:cpu D:delay d:detailed e:event G:cgroup I:interval-print \
         i:no-inherit j:json-output M:metrics n:null o:output p:pid r:repeat S:sync t:tid T:transaction \
         v:verbose x:field-separator affinity all-kernel all-user append control cputype filter \
         for-each-cgroup hide-zero-events hybrid-merge interval-clear interval-count iostat log-fd \
         metric-no-group metric-no-merge metric-no-threshold metric-only no-csv-summary no-merge \
         per-cache per-cluster per-core per-die per-node per-socket per-thread percore-show-thread \
         pmu-filter post pre quiet record-tpebs scale smi-cost summary table td-level timeout topdown \
         tpebs-mode",
    ),
    (
        "stat report",
        "A:no-aggr i:input per-cache per-cluster per-core per-die per-node per-socket per-thread",
    ),
    (
        "trace",
        "a:all-cpus C:cpu D:delay e:event f:force F:pf G:cgroup i:input m:mmap-pages o:output p:pid \
         s:summary S:with-summary t:tid T:time u:uid v:verbose bitmask-list bpf-summary call-graph comm \
         duration errno-summary expr failure filter filter-pids force-btf kernel-syscall-graph \
         libtraceevent_print max-events max-stack max-summary min-stack no-inherit print-sample \
         proc-map-timeout sched show-cpu show-on-off-events sort-events summary-mode switch-off switch-on \
         syscalls tool_stats",
    ),
    ("version", "build-options"),
];

fn words(table: &'static [(&str, &str)], command: &str) -> impl Iterator<Item = &'static str> + use<> {
    table.iter().find(|(name, _)| *name == command).map_or("", |(_, words)| words).split_whitespace()
}

pub fn has_command(parent: &str, name: &str) -> bool {
    words(COMMANDS, parent).any(|word| word == name)
}

pub fn long_flags(command: &str) -> impl Iterator<Item = &'static str> + use<> {
    words(FLAGS, command).filter_map(|word| word.rsplit(':').next()).filter(|name| !name.is_empty())
}

/// The long name of a letter, which is empty if it has none.
pub fn short_flag(command: &str, letter: char) -> Option<&'static str> {
    words(FLAGS, command).find_map(|word| word.strip_prefix(letter)?.strip_prefix(':'))
}

/// Whether `--no-NAME` changes what perf does even where `--NAME` was not given.
pub fn is_on_by_default(command: &str, name: &str) -> bool {
    const DEFAULTS: &[(&str, &str)] = &[
        ("record", "buildid-mmap period timestamp"),
        ("report", "skip-empty source"),
        ("script", "merge-callchains"),
        ("stat", "affinity"),
        ("trace", "comm syscalls"),
        ("sched timehist", "call-graph"),
        ("probe", "demangle"),
    ];
    words(DEFAULTS, command).any(|word| word == name)
}
