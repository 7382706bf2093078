//! Assembles the script that decides exact calls, encodes its arguments and parses its replies.
//!
//! lua/run.lua describes the binary layout of a call, and lua/decide.lua that of a reply.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use redis::Cmd;

use super::key_map::{KeyMap, create_key_map};
use crate::denied::{Denied, DeniedKind};
use crate::policy::{Calendar, Period, Policy, PolicyKind, WindowKind, gcd};
use crate::redis::client::Script;
use crate::redis::error::{Error, ErrorKind};
use crate::redis::key_names::format_log_key;
use crate::sys::wall_clock::to_unix_nanos;
use crate::time::NEVER;

/// The Lua files form one chunk, so each can use the top-level locals of those before it.
pub(super) static DECIDE_SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    let source = concat!(
        include_str!("lua/peak_history.lua"),
        include_str!("lua/meters.lua"),
        include_str!("lua/fixed_layout.lua"),
        include_str!("lua/decide.lua"),
        include_str!("lua/fast_path.lua"),
        include_str!("lua/run.lua")
    );
    Script::new(inline_constants(include_str!("lua/indices.lua"), source))
});

/// Replaces each identifier in `source` that `definitions` declares as `local NAME = VALUE` with its value.
///
/// Lua 5.1 has no compile-time constants. As locals, they would be upvalues that every run must bind and load.
fn inline_constants(definitions: &str, source: &str) -> String {
    let constants: HashMap<_, _> =
        definitions.lines().filter_map(|line| line.strip_prefix("local ")?.split_once(" = ")).collect();
    let is_delimiter = |character: char| !character.is_ascii_alphanumeric() && character != '_';
    let mut output = String::with_capacity(source.len());
    for token in source.split_inclusive(is_delimiter) {
        let identifier = token.trim_end_matches(is_delimiter);
        output.push_str(constants.get(identifier).unwrap_or(&identifier));
        output.push_str(&token[identifier.len()..]);
    }
    output
}

/// The maximum amount of tokens or microseconds. Lua's numbers are exact up to 2^53, so sums of these stay exact.
pub(super) const MAX_SCRIPT_INTEGER: u64 = 1 << 50;

/// How many window ends of a calendar the script receives. It assumes the average length for all other windows.
const CALENDAR_WINDOW_COUNT: usize = 16;

/// How many of those windows precede the current one.
const PAST_CALENDAR_WINDOW_COUNT: i128 = 3;

/// The index of the first policy signature in Lua's `ARGV`, after the time and the packed calls.
const FIRST_SIGNATURE_INDEX: u16 = 3;

/// The size of a packed call with one operation, in bytes.
const PACKED_CALL_SIZE: usize = 28;

/// Whether [`encode_signature`] returned `signature` for a bucket.
fn is_bucket(signature: &str) -> bool {
    signature.starts_with('b')
}

/// Whether [`encode_signature`] returned `signature` for a sliding log.
fn is_sliding_log(signature: &str) -> bool {
    signature.starts_with('l')
}

/// Encodes `policy` for the script, in the format that docs/redis-format.md specifies. Returns `None` for an unlimited
/// or a blocked policy, which has no state.
pub(super) fn encode_signature(policy: &Policy) -> Result<Option<Arc<str>>, Error> {
    let reject = |reason: &str| {
        Err(Error::new(
            ErrorKind::UnsupportedPolicy,
            format!("cannot store the policy {policy} in Redis: {reason}"),
        ))
    };
    let burst = policy.burst();
    let rate = match policy.rate() {
        Some(rate) if burst > 0 => rate,
        _ => return Ok(None),
    };
    let amount = u128::from(rate.amount());
    let period = rate.period().as_micros();
    if policy.initial.is_some() {
        return reject("`initial` is not supported, because a key expires when its balance is full");
    }
    if rate.period().subsec_nanos() % 1_000 != 0 {
        return reject("the period must be a whole number of microseconds");
    }
    if amount.max(period).max(burst.into()) > MAX_SCRIPT_INTEGER.into() {
        return reject("the amount and the burst must be at most 2^50, and the period at most 35 years");
    }
    let signature = match policy.kind {
        PolicyKind::Window { kind: WindowKind::Fixed, .. } => format!("f/{amount}/{period}/1"),
        PolicyKind::Window { kind: WindowKind::Segmented(segment_count), .. } => {
            format!("s/{amount}/{period}/{segment_count}")
        }
        PolicyKind::Window { kind: WindowKind::Sliding, .. } => format!("w/{amount}/{period}/1"),
        PolicyKind::Window { kind: WindowKind::Log, .. } => format!("l/{amount}/{period}/1"),
        PolicyKind::Window { kind: WindowKind::Calendar(calendar), .. } => {
            format!("c/{amount}/{period}/1/{}", calendar.format_alignment())
        }
        _ => {
            let divisor = gcd(amount, period);
            format!("b/{burst}/{}/{}", period / divisor, amount / divisor)
        }
    };
    Ok(Some(signature.into()))
}

/// Whether a debit may be refunded later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DebitKind {
    Final,
    /// A bucket then stores its peak history until it is full, which makes the refund exact.
    Refundable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    /// Debits as many tokens as are available up to `max_tokens`, if at least `min_tokens` are.
    Debit { min_tokens: u64, max_tokens: u64, kind: DebitKind },
    /// Reports when a debit of this many tokens would succeed.
    Peek(u64),
    /// Debits this many tokens unconditionally, which may cause debt.
    Charge(u64),
    /// Returns `tokens` of the debit whose reply had the time `debited_at`.
    Refund { tokens: u64, debited_at: u64 },
    /// Denies all debits for this duration.
    Pause { micros: u64 },
    /// Restores the full balance.
    Reset,
}

impl Operation {
    pub(crate) fn debit_exactly(tokens: u64, kind: DebitKind) -> Self {
        Self::Debit { min_tokens: tokens, max_tokens: tokens, kind }
    }

    /// Whether the operation can be left unsent without losing a state change that the caller relies on.
    pub(super) fn is_discardable(self) -> bool {
        matches!(self, Self::Debit { .. } | Self::Peek(_))
    }
}

/// An operation on one key under one policy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct KeyOperation {
    pub(super) key: Arc<[u8]>,
    pub(super) signature: Arc<str>,
    pub(super) operation: Operation,
}

/// The script's reply to one call, or to a run of equal calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ScriptReply {
    /// How many of the equal calls were granted.
    pub(super) granted_count: u64,
    /// The tokens that each granted call received.
    pub(super) granted_tokens: u64,
    /// The denial of the remaining calls, or the one that the next equal call would receive. After a charge, its retry
    /// time is the duration of the debt.
    pub(crate) next_denial: Option<Denied>,
    /// The index of the operation that causes `next_denial`.
    pub(super) denying_index: usize,
    /// The key's time, in microseconds since the Unix epoch.
    pub(super) decided_at: u64,
    pub(crate) available_tokens: u64,
}

impl ScriptReply {
    /// The denial of this call itself, if it was not granted.
    pub(super) fn denial(&self) -> Option<Denied> {
        if self.granted_count == 0 { self.next_denial } else { None }
    }
}

/// The keys and arguments of one run of [`DECIDE_SCRIPT`].
pub(super) struct ScriptArguments {
    keys: Vec<Arc<[u8]>>,
    /// The index of each key in Lua's `KEYS`. A key must appear once, because the script caches its state by index.
    key_indices: KeyMap<u16>,
    signatures: Vec<Arc<str>>,
    pub(super) packed_calls: Vec<u8>,
    /// Replaces the server's clock in tests, in microseconds since the Unix epoch.
    pub(super) clock_override: Option<u64>,
}

impl ScriptArguments {
    /// Allocates for `call_count` calls with one key each.
    pub(super) fn with_capacity(call_count: usize) -> Self {
        Self {
            keys: Vec::with_capacity(call_count),
            key_indices: create_key_map(call_count),
            signatures: Vec::new(),
            packed_calls: Vec::with_capacity(call_count * PACKED_CALL_SIZE),
            clock_override: None,
        }
    }

    /// Appends `repeat_count` equal calls. If a call has several `operations`, each must be a debit of a fixed amount,
    /// and the script applies all or none.
    pub(super) fn push_call(&mut self, operations: &[KeyOperation], repeat_count: u16) {
        self.packed_calls.extend((operations.len() as u16).to_le_bytes());
        self.packed_calls.extend(repeat_count.to_le_bytes());
        for KeyOperation { key, signature, operation } in operations {
            let key_index = self.intern_key(Arc::clone(key));
            let log_index = if is_sliding_log(signature) {
                self.intern_key(format_log_key(key, signature).into())
            } else {
                0
            };
            let signature_index = self.intern_signature(signature);
            let (opcode, amount, operand) = match *operation {
                Operation::Debit { min_tokens, max_tokens, kind: DebitKind::Refundable }
                    if is_bucket(signature) =>
                {
                    (0, min_tokens, max_tokens)
                }
                Operation::Debit { min_tokens, max_tokens, .. } => (1, min_tokens, max_tokens),
                Operation::Peek(tokens) => (2, tokens, 0),
                Operation::Charge(tokens) => (3, tokens, 0),
                Operation::Refund { tokens, debited_at } => (4, tokens, debited_at),
                Operation::Pause { micros } => (5, micros, 0),
                Operation::Reset => (6, 0, 0),
            };
            for field in [opcode, key_index, log_index, signature_index] {
                self.packed_calls.extend(field.to_le_bytes());
            }
            for field in [amount.min(MAX_SCRIPT_INTEGER), operand] {
                self.packed_calls.extend((field as f64).to_le_bytes());
            }
        }
    }

    /// Adds `key` if it is new, and returns its 1-based index in `KEYS`.
    fn intern_key(&mut self, key: Arc<[u8]>) -> u16 {
        *self.key_indices.entry(key).or_insert_with_key(|key| {
            self.keys.push(Arc::clone(key));
            self.keys.len() as u16
        })
    }

    /// Adds `signature` if it is new, and returns its 1-based index in `ARGV`.
    fn intern_signature(&mut self, signature: &Arc<str>) -> u16 {
        let position =
            self.signatures.iter().position(|existing| existing == signature).unwrap_or_else(|| {
                self.signatures.push(Arc::clone(signature));
                self.signatures.len() - 1
            });
        FIRST_SIGNATURE_INDEX + position as u16
    }

    /// Appends the key count, `KEYS` and `ARGV` to an `EVAL` or `EVALSHA` command.
    pub(super) fn append_to(&self, command: &mut Cmd) {
        command.arg(self.keys.len());
        for key in &self.keys {
            command.arg(&key[..]);
        }
        command.arg(self.clock_override.map_or_else(String::new, |micros| micros.to_string()));
        command.arg(&self.packed_calls[..]);
        for signature in &self.signatures {
            command.arg(self.expand_calendar_signature(signature).as_deref().unwrap_or(signature));
        }
    }

    /// Returns a calendar's `signature` followed by the ends of the windows around the current time, or `None` for any
    /// other signature. Redis has no time zone data, so the script selects among these ends by the server's clock.
    fn expand_calendar_signature(&self, signature: &str) -> Option<String> {
        // The fields are LIMIT/PERIOD/1/ALIGNMENT.
        let mut fields = signature.strip_prefix("c/")?.splitn(4, '/');
        let period = Duration::from_micros(fields.nth(1)?.parse().ok()?);
        let calendar = Calendar::from_alignment(Period::from_mean_duration(period)?, fields.nth(1)?).ok()?;
        let now_nanos = self
            .clock_override
            .map_or_else(|| to_unix_nanos(SystemTime::now()), |micros| i128::from(micros) * 1_000);
        let first_end = calendar.end(now_nanos - PAST_CALENDAR_WINDOW_COUNT * period.as_nanos() as i128);
        let window_ends = std::iter::successors(Some(first_end), |&end| Some(calendar.end(end)));
        let append_end = |text, end_nanos: i128| format!("{text} {}", end_nanos / 1_000);
        Some(window_ends.take(CALENDAR_WINDOW_COUNT).fold(signature.to_owned(), append_end))
    }
}

/// Yields the reply to each call, or `None` if a key of the call holds a value that this version cannot parse.
pub(super) fn parse_replies(packed_replies: &[u8]) -> impl Iterator<Item = Option<ScriptReply>> {
    const FIELD_COUNT: usize = 7;
    const FIELD_SIZE: usize = size_of::<f64>();
    packed_replies.chunks_exact(FIELD_COUNT * FIELD_SIZE).map(|bytes| {
        let parse_field =
            |index: usize| f64::from_le_bytes(std::array::from_fn(|offset| bytes[index * FIELD_SIZE + offset]));
        let [status, granted_count, granted_tokens, wait_micros, denying_index, decided_at, available_tokens] =
            std::array::from_fn(parse_field);
        let wait_nanos = if wait_micros < 0.0 { NEVER } else { wait_micros as u64 * 1_000 };
        let denied_kind = match status as u8 {
            0 => None,
            1 => Some(DeniedKind::Exhausted),
            2 => Some(DeniedKind::Paused),
            3 => Some(DeniedKind::TooLarge),
            _ => return None,
        };
        Some(ScriptReply {
            granted_count: granted_count as u64,
            granted_tokens: granted_tokens as u64,
            next_denial: denied_kind.map(|kind| Denied::new(kind, wait_nanos, 0)),
            denying_index: denying_index as usize - 1,
            decided_at: decided_at as u64,
            available_tokens: available_tokens as u64,
        })
    })
}
