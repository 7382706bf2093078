//! The configuration methods that the async wrapper and the blocking wrapper share.

/// Defines the methods in the `impl` block of a type that has a field `limits: IoLimits`.
macro_rules! limiter_settings {
    () => {
        /// Charges `limiter` one token for each byte that is read, in addition to any limiters that were added before.
        ///
        /// Several limiters combine as in [`limit_writes`](Self::limit_writes).
        ///
        /// A TCP peer slows down only after the socket's receive buffer is full.
        #[must_use]
        pub fn limit_reads(mut self, limiter: Limiter) -> Self {
            self.limits.add_byte_limiter(Direction::Read, limiter);
            self
        }

        /// Charges `limiter` one token for each byte that is written, in addition to any limiters that were added before.
        ///
        /// A write is debited from all of them or from none, so it holds no tokens of one while it waits for another.
        ///
        /// Each limiter is charged once, even if it is added twice or is an ancestor of another. A child replaces its
        /// ancestor. Of two children with a common ancestor, the first determines the share of that ancestor.
        #[must_use]
        pub fn limit_writes(mut self, limiter: Limiter) -> Self {
            self.limits.add_byte_limiter(Direction::Write, limiter);
            self
        }

        /// Never shortens a read or a write, for TUN devices and other I/O in which each call transfers one packet.
        ///
        /// A write waits for the tokens of all its bytes, even above the burst. A read is passed the whole buffer and is
        /// charged afterwards, so each reader may add one packet to the bound on an interval of length `t`:
        /// `burst + rate × (t + slack) + readers × packet`.
        #[must_use]
        pub fn whole_packets(mut self) -> Self {
            self.limits.enable_packet_mode();
            self
        }

        /// Replaces all the limiters for reads, or removes them with `None`, for example once a handshake identifies the tenant.
        pub fn set_read_limiter(&mut self, limiter: impl Into<Option<Limiter>>) {
            self.limits.clear_byte_limiters(Direction::Read);
            if let Some(limiter) = limiter.into() {
                self.limits.add_byte_limiter(Direction::Read, limiter);
            }
        }

        /// Replaces all the limiters for writes, or removes them with `None`.
        pub fn set_write_limiter(&mut self, limiter: impl Into<Option<Limiter>>) {
            self.limits.clear_byte_limiters(Direction::Write);
            if let Some(limiter) = limiter.into() {
                self.limits.add_byte_limiter(Direction::Write, limiter);
            }
        }

        /// Returns the first limiter for reads, if there is one.
        pub fn read_limiter(&self) -> Option<&Limiter> {
            self.limits.byte_limiters(Direction::Read).next()
        }

        /// Returns the first limiter for writes, if there is one.
        pub fn write_limiter(&self) -> Option<&Limiter> {
            self.limits.byte_limiters(Direction::Write).next()
        }
    };
}
