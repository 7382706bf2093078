//! Rejection of TOML that is deeper or wider than any valid document, before it is parsed.
//!
//! The TOML parser recurses into nested tables and allocates about a kilobyte per table. This check runs only the
//! lexer, and stops at the first violation.

use std::borrow::Cow;
use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use toml_parser::Source;
use toml_parser::lexer::{Token, TokenKind};

use super::error::ConfigErrorKind;
use super::size_limits::{
    MAX_KEYED_COUNT, MAX_LIMITER_COUNT, MAX_OVERRIDE_COUNT, format_entry_limits_exceeded,
};

const MAX_ENTRY_COUNT: usize = MAX_LIMITER_COUNT + MAX_KEYED_COUNT;

/// The depth of the longest valid path, `keyed.NAME.overrides.KEY`.
const MAX_KEY_DEPTH: usize = 4;

/// The maximum number of distinct keys at each depth. The top level allows a few unknown keys, so that the TOML
/// parser reports those with a more specific error.
const MAX_KEY_COUNTS: [usize; MAX_KEY_DEPTH] = [16, MAX_ENTRY_COUNT, 5 * MAX_ENTRY_COUNT, MAX_OVERRIDE_COUNT];

/// No valid document has more tokens per distinct key, excluding whitespace and comments.
const MAX_TOKENS_PER_KEY: usize = 16;

/// Added to the key count in the token limit, so that small malformed documents reach the TOML parser.
const KEY_COUNT_MARGIN: usize = 1_000;

pub(super) struct PrecheckError {
    pub(super) kind: ConfigErrorKind,
    /// The byte offset of the token that violates a limit.
    pub(super) offset: usize,
    pub(super) cause: String,
}

impl PrecheckError {
    fn new(kind: ConfigErrorKind, token: Token, cause: impl Into<String>) -> Self {
        Self { kind, offset: token.span().start(), cause: cause.into() }
    }

    fn too_deep(token: Token) -> Self {
        let cause = format!(
            "nested too deeply: the maximum depth is {MAX_KEY_DEPTH}; put a name or a key that has dots in quotes"
        );
        Self::new(ConfigErrorKind::TooLarge, token, cause)
    }
}

/// A dotted key path, identified by its hash. The default is the root table.
#[derive(Clone, Copy, Default)]
struct KeyPath {
    hash: u64,
    depth: usize,
}

/// The position of the lexer in the document's structure.
#[derive(Clone, Copy, Default)]
struct Position {
    path: KeyPath,
    /// Whether the next string or bare word is a value rather than a key.
    is_in_value: bool,
}

#[derive(Default)]
struct Prechecker {
    hasher: RandomState,
    path_hashes: HashSet<u64>,
    /// The number of distinct keys at each depth.
    key_counts: [usize; MAX_KEY_DEPTH],
    token_count: usize,
    /// The path of the most recent `[table]` header.
    table_path: KeyPath,
    position: Position,
    /// For each open inline table or array, the position at which each of its elements starts.
    open_containers: Vec<Position>,
}

/// Checks the nesting depth, the key counts and the token count of `text`.
pub(super) fn precheck_toml(text: &str) -> Result<(), PrecheckError> {
    let source = Source::new(text);
    let mut prechecker = Prechecker::default();
    for token in source.lex() {
        prechecker.advance_position(&source, token)?;
        prechecker.count_token(token)?;
    }
    Ok(())
}

impl Prechecker {
    fn advance_position(&mut self, source: &Source<'_>, token: Token) -> Result<(), PrecheckError> {
        let is_top_level = self.open_containers.is_empty();
        match token.kind() {
            TokenKind::Newline if is_top_level => {
                self.position = Position { path: self.table_path, is_in_value: false }
            }
            TokenKind::Newline
            | TokenKind::Whitespace
            | TokenKind::Comment
            | TokenKind::Dot
            | TokenKind::Eof => {}
            TokenKind::Equals => self.position.is_in_value = true,
            TokenKind::Comma => {
                if let Some(&element_start) = self.open_containers.last() {
                    self.position = element_start;
                }
            }
            // The start and the end of a `[table]` header.
            TokenKind::LeftSquareBracket if is_top_level && !self.position.is_in_value => {
                self.position.path = KeyPath::default();
            }
            TokenKind::RightSquareBracket if is_top_level => self.table_path = self.position.path,
            TokenKind::LeftSquareBracket | TokenKind::LeftCurlyBracket => {
                if self.open_containers.len() == MAX_KEY_DEPTH {
                    return Err(PrecheckError::too_deep(token));
                }
                // An array holds values, and an inline table holds keys.
                self.position.is_in_value = token.kind() == TokenKind::LeftSquareBracket;
                self.open_containers.push(self.position);
            }
            TokenKind::RightSquareBracket | TokenKind::RightCurlyBracket => {
                self.open_containers.pop();
                self.position.is_in_value = !is_top_level;
            }
            _ if self.position.is_in_value => {}
            _ => self.push_key(source, token)?,
        }
        Ok(())
    }

    /// Appends the key in `token` to the current path, and counts the path if it is new.
    fn push_key(&mut self, source: &Source<'_>, token: Token) -> Result<(), PrecheckError> {
        let parent = self.position.path;
        if parent.depth == MAX_KEY_DEPTH {
            return Err(PrecheckError::too_deep(token));
        }
        let mut key = Cow::from("");
        if let Some(raw_key) = source.get(token) {
            raw_key.decode_key(&mut key, &mut ());
        }
        let hash = self.hasher.hash_one((parent.hash, key));
        self.position.path = KeyPath { hash, depth: parent.depth + 1 };
        let is_new_path = self.path_hashes.insert(hash);
        if is_new_path {
            self.key_counts[parent.depth] += 1;
        }
        if self.key_counts[parent.depth] <= MAX_KEY_COUNTS[parent.depth] {
            Ok(())
        } else if parent.depth == 0 {
            let cause = "unknown fields; the top level has only `version`, `limiters` and `keyed`";
            Err(PrecheckError::new(ConfigErrorKind::Syntax, token, cause))
        } else {
            Err(PrecheckError::new(ConfigErrorKind::TooLarge, token, format_entry_limits_exceeded()))
        }
    }

    fn count_token(&mut self, token: Token) -> Result<(), PrecheckError> {
        if !matches!(token.kind(), TokenKind::Newline | TokenKind::Whitespace | TokenKind::Comment) {
            self.token_count += 1;
        }
        if self.token_count > MAX_TOKENS_PER_KEY * (self.path_hashes.len() + KEY_COUNT_MARGIN) {
            let cause =
                "not a document of limits: the text is mostly repeated keys, arrays or unexpected tokens";
            return Err(PrecheckError::new(ConfigErrorKind::Syntax, token, cause));
        }
        Ok(())
    }
}
