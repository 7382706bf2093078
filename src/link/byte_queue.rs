//! A FIFO queue of bytes, whose memory follows its length.

use std::collections::VecDeque;

use tokio::io::ReadBuf;

const MAX_BLOCK_SIZE: usize = 64 << 10;

/// The bytes are stored in blocks that never grow, so each byte is copied in once and out once.
#[derive(Debug, Default)]
pub(super) struct ByteQueue {
    blocks: VecDeque<Vec<u8>>,
    /// The number of bytes of the first block that have been read.
    read_offset: usize,
    len: usize,
}

impl ByteQueue {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn push_bytes(&mut self, mut bytes: &[u8]) {
        let min_block_size = self.len.min(MAX_BLOCK_SIZE);
        self.len += bytes.len();
        if let Some(last) = self.blocks.back_mut() {
            let (head, tail) = bytes.split_at(bytes.len().min(last.capacity() - last.len()));
            last.extend_from_slice(head);
            bytes = tail;
        }
        for chunk in bytes.chunks(MAX_BLOCK_SIZE) {
            let mut block = Vec::with_capacity(chunk.len().max(min_block_size));
            block.extend_from_slice(chunk);
            self.blocks.push_back(block);
        }
    }

    /// Moves the first `byte_count` bytes to `buf`. Both must be large enough.
    pub(super) fn pop_into(&mut self, buf: &mut ReadBuf<'_>, mut byte_count: usize) {
        self.len -= byte_count;
        while byte_count > 0 {
            let unread = &self.blocks[0][self.read_offset..];
            let read_len = unread.len().min(byte_count);
            buf.put_slice(&unread[..read_len]);
            byte_count -= read_len;
            self.read_offset += read_len;
            if read_len == unread.len() {
                self.blocks.pop_front();
                self.read_offset = 0;
            }
        }
        if self.blocks.is_empty() {
            self.blocks = VecDeque::new();
        }
    }

    /// Discards all but the first `max_len` bytes.
    pub(super) fn truncate(&mut self, max_len: usize) {
        self.len = self.len.min(max_len);
        let mut remaining_len = self.read_offset + self.len;
        self.blocks.retain_mut(|block| {
            block.truncate(remaining_len);
            remaining_len -= block.len();
            !block.is_empty()
        });
    }
}
