//! perf pads an indented name to a width that follows the earlier ones.
//!
//! A worker has not seen the names before its batch, but its first few usually leave only one width possible. It marks
//! those for the serial end of the pipeline, and pads the others itself. Its text starts with a [`Header`].

use crate::digits::pad;

/// Stands before and after a name. No name can hold it, since it is a control character.
const MARK: u8 = 3;
const STEP: usize = 32;
/// A name narrows the column if it would be padded by more.
const MOST_PADDING: usize = 52;
const WORD: usize = size_of::<usize>();
const HEADER_LEN: usize = 3 * WORD;

#[derive(Clone, Copy)]
struct Header {
    /// The widths that are possible after the last name. There are at most two, or else any is.
    widths: [usize; 2],
    /// The end of the last marked name.
    marked: usize,
}

impl Header {
    const ANY: [usize; 2] = [0, usize::MAX];

    #[inline(always)]
    fn read(text: &[u8]) -> Self {
        let (words, _) = text[..HEADER_LEN].as_chunks();
        let word = |index: usize| usize::from_ne_bytes(words[index]);
        Self { widths: [word(0), word(1)], marked: word(2) }
    }

    fn write(self, text: &mut [u8]) {
        let words = [self.widths[0], self.widths[1], self.marked].map(usize::to_ne_bytes);
        text[..HEADER_LEN].copy_from_slice(words.as_flattened());
    }

    #[inline(always)]
    fn width(self) -> Option<usize> {
        (self.widths[0] == self.widths[1]).then_some(self.widths[0])
    }
}

#[inline(always)]
fn width_after(width: usize, len: usize) -> usize {
    let fits = len == 0 || len <= width && width <= len + MOST_PADDING;
    if fits { width } else { (len + 4).next_multiple_of(STEP) }
}

/// Starts a batch's text.
pub fn start(out: &mut Vec<u8>) {
    out.resize(HEADER_LEN, 0);
    Header { widths: Header::ANY, marked: HEADER_LEN }.write(out);
}

/// Pads or marks the name that runs from `start` to the end of a batch's text.
#[inline(always)]
pub fn end_name(out: &mut Vec<u8>, start: usize) {
    let (header, len) = (Header::read(out), out.len() - start);
    let Some(width) = header.width() else { return mark(out, start, header) };
    let width = width_after(width, len);
    if width != header.widths[0] {
        Header { widths: [width; 2], ..header }.write(out);
    }
    pad(out, width - len);
}

#[inline(never)]
fn mark(out: &mut Vec<u8>, start: usize, header: Header) {
    let len = out.len() - start;
    out.insert(start, MARK);
    out.push(MARK);
    let widths = if header.widths == Header::ANY && len != 0 {
        [len.next_multiple_of(STEP), (len + MOST_PADDING) / STEP * STEP]
    } else {
        header.widths.map(|width| width_after(width, len))
    };
    Header { widths, marked: out.len() }.write(out);
}

/// The serial end.
#[derive(Default)]
pub struct Indents {
    width: usize,
    padded: Vec<u8>,
}

impl Indents {
    /// A batch's finished text, in two parts.
    pub fn pad<'a>(&'a mut self, text: &'a [u8]) -> [&'a [u8]; 2] {
        let header = Header::read(text);
        let (marked, rest) = (&text[HEADER_LEN..header.marked], &text[header.marked..]);
        self.padded.clear();
        let (mut marks, mut done) = (memchr::memchr_iter(MARK, marked), 0);
        while let (Some(start), Some(end)) = (marks.next(), marks.next()) {
            self.padded.extend_from_slice(&marked[done..start]);
            self.padded.extend_from_slice(&marked[start + 1..end]);
            let len = end - start - 1;
            self.width = width_after(self.width, len);
            pad(&mut self.padded, self.width - len);
            done = end + 1;
        }
        self.width = header.width().unwrap_or(self.width);
        [&self.padded, rest]
    }
}

#[test]
fn padding_does_not_depend_on_where_batches_start() {
    let lengths: Vec<usize> = (0..3000).map(|index| (index / 3 * 7 % 45) * (index / 100 % 5)).collect();
    let (mut expected, mut width) = (String::new(), 0);
    for &len in &lengths {
        width = width_after(width, len);
        expected += &format!(">{:width$}\n", "x".repeat(len));
    }
    for batch_len in [1, 2, 3, 7, 64, 3000] {
        let (mut indents, mut all) = (Indents::default(), Vec::new());
        for batch in lengths.chunks(batch_len) {
            let mut text = Vec::new();
            start(&mut text);
            for len in batch {
                text.push(b'>');
                let start = text.len();
                text.resize(start + len, b'x');
                end_name(&mut text, start);
                text.push(b'\n');
            }
            all.extend(indents.pad(&text).concat());
        }
        assert!(all == expected.as_bytes(), "batches of {batch_len}");
    }
}
