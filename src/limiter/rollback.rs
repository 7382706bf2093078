//! All-or-nothing debits from several limiters that cannot be locked together.

use smallvec::SmallVec;

/// Calls `debit` on each of `items` in order. It returns what is needed to refund that item, or `None` if nothing is.
///
/// At the first error, passes the earlier debits to `refund` in reverse order and returns that error.
#[inline(always)]
pub(crate) fn debit_all_or_none<I, D, E>(
    items: impl IntoIterator<Item = I>,
    mut debit: impl FnMut(I) -> Result<Option<D>, E>,
    refund: impl FnMut(D),
) -> Result<(), E> {
    let mut debits = SmallVec::<[D; 4]>::new();
    for item in items {
        match debit(item) {
            Ok(Some(debit)) => debits.push(debit),
            Ok(None) => {}
            Err(error) => {
                debits.drain(..).rev().for_each(refund);
                return Err(error);
            }
        }
    }
    Ok(())
}
