//! Support for the release build, which links glibc statically to run on any distribution.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
}

/// Restricts NSS lookups to glibc's built-in services. The host's `nsswitch.conf` may name modules,
/// such as systemd's, which would load a second C library into the process and crash it.
pub(crate) fn ignore_nss_modules() {
    for (database, services) in
        [(c"hosts", c"files dns"), (c"passwd", c"files"), (c"group", c"files")]
    {
        // SAFETY: both are C strings, and no other thread has started.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
