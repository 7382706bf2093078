//! The two directions of a link, as indices into per-direction arrays.

use std::ops::Range;

/// [`UP`] or [`DOWN`]. An end of a connection is identified by the direction in which it writes.
pub(super) type Direction = usize;

/// One direction, or both.
pub(super) type Directions = Range<Direction>;

/// From the first end of a pair to the second.
pub(super) const UP: Direction = 0;

/// From the second end of a pair to the first.
pub(super) const DOWN: Direction = 1;

pub(super) const BOTH_DIRECTIONS: Directions = UP..DOWN + 1;

pub(super) fn reverse_direction(direction: Direction) -> Direction {
    direction ^ 1
}
