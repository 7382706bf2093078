//! Integer division and scaling with 128-bit intermediate values.

/// Returns `dividend / divisor`, rounded down.
///
/// Most dividends fit in 64 bits, where division is several times faster than in 128 bits.
#[inline]
pub(super) fn divide_floor(dividend: u128, divisor: u64) -> u128 {
    match u64::try_from(dividend) {
        Ok(dividend) => (dividend / divisor).into(),
        Err(_) => dividend / u128::from(divisor),
    }
}

/// Returns `value × numerator / denominator`, rounded down, or `u64::MAX` if that overflows or `denominator` is 0.
pub(super) fn scale_by_ratio(value: u64, numerator: u64, denominator: u64) -> u64 {
    if denominator == 0 {
        return u64::MAX;
    }
    let product = u128::from(value) * u128::from(numerator);
    divide_floor(product, denominator).try_into().unwrap_or(u64::MAX)
}
