//! Access to the CPU's cycle counter.
//!
//! This needs `unsafe`. Reading the counter takes 11 ns and reading the system clock takes 31 ns,
//! while a whole admission with the counter takes 13 ns.

pub(super) use self::arch::{is_invariant, read_cycles};

#[cfg(all(target_arch = "x86_64", not(target_env = "sgx"), not(miri)))]
#[allow(unsafe_code, unused_unsafe)]
mod arch {
    use std::arch::x86_64::{__cpuid, _rdtsc};
    use std::sync::LazyLock;

    #[inline]
    pub(crate) fn read_cycles() -> u64 {
        // SAFETY: every x86-64 processor has `rdtsc`, and the instruction accesses no memory.
        unsafe { _rdtsc() }
    }

    /// Returns `true` if the counter's frequency is the same in every power state.
    pub(crate) fn is_invariant() -> bool {
        const MAX_EXTENDED_LEAF: u32 = 0x8000_0000;
        const POWER_MANAGEMENT_LEAF: u32 = 0x8000_0007;
        const INVARIANT_TSC_BIT: u32 = 1 << 8;
        // SAFETY: every x86-64 processor has `cpuid`, and the instruction accesses no memory. The first call
        // checks that the processor supports the leaf of the second.
        static IS_INVARIANT: LazyLock<bool> = LazyLock::new(|| unsafe {
            __cpuid(MAX_EXTENDED_LEAF).eax >= POWER_MANAGEMENT_LEAF
                && __cpuid(POWER_MANAGEMENT_LEAF).edx & INVARIANT_TSC_BIT != 0
        });
        *IS_INVARIANT
    }
}

// Linux and macOS let user code read the virtual counter, whose frequency the architecture keeps constant.
#[cfg(all(target_arch = "aarch64", any(target_os = "linux", target_os = "macos"), not(miri)))]
#[allow(unsafe_code)]
mod arch {
    #[inline]
    pub(crate) fn read_cycles() -> u64 {
        let cycles: u64;
        // SAFETY: the instruction copies one register to another, and accesses no memory.
        unsafe {
            std::arch::asm!("mrs {}, cntvct_el0", out(reg) cycles, options(nomem, nostack, preserves_flags))
        };
        cycles
    }

    pub(crate) fn is_invariant() -> bool {
        true
    }
}

// Other targets have no usable counter, so every call reads the system clock.
#[cfg(any(
    miri,
    not(any(
        all(target_arch = "x86_64", not(target_env = "sgx")),
        all(target_arch = "aarch64", any(target_os = "linux", target_os = "macos"))
    ))
))]
mod arch {
    pub(crate) fn read_cycles() -> u64 {
        0
    }

    pub(crate) fn is_invariant() -> bool {
        false
    }
}
