//! How the user's locale writes numbers.
#![allow(unsafe_code, reason = "the C library's locales have no safe wrapper")]

use std::ffi::CStr;
use std::ptr;

/// The decimal mark and the thousands separator. Those of the C locale if the user's is not installed.
pub fn number_marks() -> [String; 2] {
    // SAFETY: the locale is this thread's only while its texts, which are never null, are copied.
    unsafe {
        let locale = libc::newlocale(libc::LC_NUMERIC_MASK, c"".as_ptr(), ptr::null_mut());
        if locale.is_null() {
            return [".".into(), String::new()];
        }
        let earlier = libc::uselocale(locale);
        let marks = [libc::RADIXCHAR, libc::THOUSEP]
            .map(|item| CStr::from_ptr(libc::nl_langinfo(item)).to_string_lossy().into_owned());
        libc::uselocale(earlier);
        libc::freelocale(locale);
        marks
    }
}
