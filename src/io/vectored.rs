//! Truncation of a vectored write.

use std::io::IoSlice;

/// The number of slices that Tokio's codecs, hyper and rustls pass in one call. Further slices are omitted, which is
/// valid because any write may be partial.
const MAX_SLICE_COUNT: usize = 64;

#[inline]
pub(super) fn total_len(bufs: &[IoSlice<'_>]) -> usize {
    bufs.iter().fold(0, |len: usize, buf| len.saturating_add(buf.len()))
}

/// Calls `write` with the first `allowed_len` bytes of `bufs`, which contain `total_len` bytes.
#[inline]
pub(super) fn write_prefix<R>(
    allowed_len: usize,
    total_len: usize,
    bufs: &[IoSlice<'_>],
    write: impl FnOnce(&[IoSlice<'_>]) -> R,
) -> R {
    if allowed_len == total_len {
        return write(bufs);
    }
    let mut prefix = [IoSlice::new(&[]); MAX_SLICE_COUNT];
    let mut slice_count = 0;
    let mut remaining_len = allowed_len;
    for buf in bufs.iter().filter(|buf| !buf.is_empty()).take(MAX_SLICE_COUNT) {
        let slice = &buf[..buf.len().min(remaining_len)];
        prefix[slice_count] = IoSlice::new(slice);
        slice_count += 1;
        remaining_len -= slice.len();
        if remaining_len == 0 {
            break;
        }
    }
    write(&prefix[..slice_count])
}
