//! What can go wrong, and in which calls.

/// A kind of call to a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// One item for each record.
    Put,
    /// One item for each read.
    Get,
    /// One item for each key. It stands for `headers` too.
    Contains,
    /// One item for each key.
    Remove,
    /// One item for each key.
    Touch,
    /// One item for each page.
    Scan,
    /// One item for each call.
    Flush,
    /// One item for each call.
    Resize,
    /// One item for each call.
    Wipe,
}

/// A way for an item to go wrong. Several can strike the same item.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fault {
    /// It fails as [`Io`](kvrack_backend::ErrorKind::Io), and changes nothing.
    Error,
    /// Its whole call waits until the mock is [healed](crate::Mock::heal), and then does its work.
    Hang,
    /// A get succeeds with only half of the payload. Other calls have no payload to read.
    ShortRead,
    /// A get returns, or a put stores, the payload with one byte flipped, and succeeds.
    Damage,
    /// Its whole call waits for `late_by`, and then does its work.
    Late,
}

/// What damage does to a payload.
pub(crate) fn flip(payload: &mut [u8]) {
    if let Some(byte) = payload.get_mut(payload.len() / 2) {
        // Adding, unlike inverting, does not mend a byte that is damaged twice.
        *byte = byte.wrapping_add(0x55);
    }
}
