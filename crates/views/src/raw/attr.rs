//! An attr, field by field.
//!
//! perf looks PMUs and tracepoints up on the machine that it runs on. Here they come from the recording.

use ferf_abi::{Attr, AttrFlags, EventType, printable};
use ferf_kernel_types::{Format, TracingData};
use ferf_perfdata::Features;
use ferf_perfdata::features::PmuMapping;

use super::notation::{Hex, join};

const TYPES: &str = "HARDWARE SOFTWARE TRACEPOINT HW_CACHE RAW BREAKPOINT";
const HARDWARE: &str = "CPU_CYCLES INSTRUCTIONS CACHE_REFERENCES CACHE_MISSES BRANCH_INSTRUCTIONS \
                        BRANCH_MISSES BUS_CYCLES STALLED_CYCLES_FRONTEND STALLED_CYCLES_BACKEND REF_CPU_CYCLES";
const SOFTWARE: &str = "CPU_CLOCK TASK_CLOCK PAGE_FAULTS CONTEXT_SWITCHES CPU_MIGRATIONS PAGE_FAULTS_MIN \
                        PAGE_FAULTS_MAJ ALIGNMENT_FAULTS EMULATION_FAULTS DUMMY BPF_OUTPUT CGROUP_SWITCHES";
/// perf lists these in an order of its own, after the other fields of a sample.
const LATE_SAMPLE_FIELDS: [&str; 11] = [
    "IDENTIFIER",
    "REGS_INTR",
    "DATA_SRC",
    "WEIGHT",
    "PHYS_ADDR",
    "AUX",
    "CGROUP",
    "DATA_PAGE_SIZE",
    "CODE_PAGE_SIZE",
    "WEIGHT_STRUCT",
    "TRANSACTION",
];

/// What a recording calls its PMUs and tracepoints.
pub struct Names {
    pmus: Vec<PmuMapping>,
    tracing_data: Option<TracingData>,
}

impl Names {
    pub fn new(features: &Features) -> Self {
        let tracing_data = features.tracing_data.as_ref().and_then(|bytes| TracingData::parse(bytes).ok());
        Self { pmus: features.pmu_mappings.clone().unwrap_or_default(), tracing_data }
    }

    pub fn tracepoint(&self, attr: &Attr) -> Option<&Format> {
        self.tracing_data.as_ref()?.format(attr.config)
    }

    /// Appends `, name = value` for each field in use.
    pub fn write_attr(&self, out: &mut Vec<u8>, attr: &Attr) {
        for (name, value) in self.fields(attr) {
            put!(out, ", {name} = {value}");
        }
    }

    /// The type, the config, and every other field that is not zero.
    pub fn fields(&self, attr: &Attr) -> Vec<(String, String)> {
        let noted = |value: String, note: Option<String>| {
            note.map(|note| format!("{value} ({note})")).unwrap_or(value)
        };
        let mut fields = vec![
            ("type".into(), noted(attr.kind.0.to_string(), self.type_name(attr.kind))),
            ("size".into(), attr.size.to_string()),
            ("config".into(), noted(Hex(attr.config).to_string(), self.config_name(attr))),
        ];
        let others = other_fields(attr).into_iter();
        fields.extend(others.filter(|(_, value)| !matches!(&value[..], "" | "0")));
        fields
    }

    fn pmu(&self, kind: u64) -> Option<&str> {
        self.pmus.iter().find(|pmu| u64::from(pmu.kind) == kind).map(|pmu| &pmu.name[..])
    }

    fn type_name(&self, kind: EventType) -> Option<String> {
        let (fixed, pmu) =
            (nth("PERF_TYPE_", TYPES, kind.0.into()), self.pmu(kind.0.into()).map(String::from));
        if kind == EventType::RAW { pmu.or(fixed) } else { fixed.or(pmu) }
    }

    fn config_name(&self, attr: &Attr) -> Option<String> {
        let config = attr.config;
        let cache = || {
            let result = nth("PERF_COUNT_HW_CACHE_RESULT_", "ACCESS MISS", config >> 16 & 0xff)?;
            let operation = nth("PERF_COUNT_HW_CACHE_OP_", "READ WRITE PREFETCH", config >> 8 & 0xff)?;
            let cache = nth("PERF_COUNT_HW_CACHE_", "L1D L1I LL DTLB ITLB BPU NODE", config & 0xff)?;
            Some(format!("{result} | {operation} | {cache}"))
        };
        let generic = match attr.kind {
            EventType::HARDWARE => nth("PERF_COUNT_HW_", HARDWARE, config & 0xffff_ffff)?,
            EventType::HW_CACHE => cache()?,
            EventType::SOFTWARE => return nth("PERF_COUNT_SW_", SOFTWARE, config),
            EventType::TRACEPOINT => {
                let format = self.tracepoint(attr)?;
                return Some(printable(format!("{}:{}", format.system(), format.name()).as_bytes()).into());
            }
            _ => return None,
        };
        let hybrid_pmu = self.pmu(config >> 32).filter(|_| config >> 32 != 0);
        Some(hybrid_pmu.map(|pmu| format!("{pmu}/{generic}/")).unwrap_or(generic))
    }
}

fn nth(prefix: &str, names: &str, index: u64) -> Option<String> {
    names.split(' ').nth(index.try_into().ok()?).map(|name| format!("{prefix}{name}"))
}

fn other_fields(attr: &Attr) -> Vec<(String, String)> {
    let mut fields = Vec::new();
    let mut add = |name: &str, value: &dyn ToString| fields.push((name.to_lowercase(), value.to_string()));
    let mut sample_fields: Vec<_> = attr.sample_type.iter_names().map(|(name, _)| name).collect();
    sample_fields.sort_by_key(|name| LATE_SAMPLE_FIELDS.iter().position(|late| late == name));
    add("{ sample_period, sample_freq }", &attr.sample_period);
    add("sample_type", &sample_fields.join("|"));
    add("read_format", &join(attr.read_format.iter_names().map(|(name, _)| name), "|"));
    for (name, flag) in AttrFlags::all().iter_names() {
        if flag == AttrFlags::MMAP_DATA {
            add("precise_ip", &attr.precise_ip);
        }
        add(name, &u8::from(attr.flags.contains(flag)));
    }
    add("{ wakeup_events, wakeup_watermark }", &attr.wakeup_events);
    add("bp_type", &attr.bp_type);
    add("{ bp_addr, config1 }", &Hex(attr.config1));
    add("{ bp_len, config2 }", &Hex(attr.config2));
    add("branch_sample_type", &join(attr.branch_sample_type.iter_names().map(|(name, _)| name), "|"));
    add("sample_regs_user", &Hex(attr.sample_regs_user));
    add("sample_stack_user", &attr.sample_stack_user);
    add("clockid", &attr.clockid);
    add("sample_regs_intr", &Hex(attr.sample_regs_intr));
    add("sample_simd_regs_enabled", &attr.simd.regs_enabled);
    add("sample_simd_pred_reg_qwords", &attr.simd.pred_reg_qwords);
    add("sample_simd_vec_reg_qwords", &attr.simd.vec_reg_qwords);
    add("sample_simd_pred_reg_intr", &Hex(attr.simd.pred_reg_intr.into()));
    add("sample_simd_pred_reg_user", &Hex(attr.simd.pred_reg_user.into()));
    add("sample_simd_vec_reg_intr", &Hex(attr.simd.vec_reg_intr));
    add("sample_simd_vec_reg_user", &Hex(attr.simd.vec_reg_user));
    add("aux_watermark", &attr.aux_watermark);
    add("sample_max_stack", &attr.sample_max_stack);
    add("aux_sample_size", &attr.aux_sample_size);
    add("sig_data", &attr.sig_data);
    for (bit, name) in ["aux_start_paused", "aux_pause", "aux_resume"].into_iter().enumerate() {
        add(name, &(attr.aux_action >> bit & 1));
    }
    add("config3", &Hex(attr.config3));
    add("config4", &Hex(attr.config4));
    fields
}
