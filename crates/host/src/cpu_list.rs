//! Lists of CPUs in the kernel's notation, such as `0-3,8`.

/// CPU numbers are below this. Linux itself stops at 8192.
const LIMIT: u32 = 1 << 16;

/// The CPUs in a list, sorted and each once; `None` if it is not a list.
pub fn parse(text: &str) -> Option<Vec<u32>> {
    let mut ranges = Vec::new();
    for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
        ranges.push((first <= last && last < LIMIT).then_some((first, last))?);
    }
    ranges.sort_unstable();
    let mut cpus: Vec<u32> = Vec::new();
    for (first, last) in ranges {
        cpus.extend(cpus.last().map_or(first, |seen| first.max(seen + 1))..=last);
    }
    Some(cpus)
}

/// Sorted CPUs as a list.
pub fn format(cpus: &[u32]) -> String {
    let runs = cpus.chunk_by(|cpu, next| cpu + 1 == *next).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

#[test]
fn lists_are_merged_and_bad_ones_refused() {
    assert_eq!(format(&parse("8,0-2,1-3,10-11").unwrap()), "0-3,8,10-11");
    for bad in ["3-1", "x", "-1", "0-4294967295"] {
        assert_eq!(parse(bad), None, "{bad}");
    }
}
