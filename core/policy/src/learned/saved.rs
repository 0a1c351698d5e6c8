//! What has been learnt, as bytes: the model, and nothing of any one prompt.

use super::model::Model;

/// It changes whenever the parameters change their meaning. Any other is learnt afresh.
const TAG: &[u8; 8] = b"learned1";
/// No training comes near this.
const LARGEST: f32 = 1e9;

pub(super) struct Saved {
    pub(super) model: Model,
    /// How many requests it has learnt from.
    pub(super) requests: u64,
    /// The greatest age that it has seen, in milliseconds.
    pub(super) oldest: u64,
}

impl Saved {
    pub(super) fn encode(mut self) -> Vec<u8> {
        let head = [*TAG, self.requests.to_le_bytes(), self.oldest.to_le_bytes()];
        let parameters = self.model.parameters().flat_map(|it| it.to_le_bytes());
        head.into_iter().flatten().chain(parameters).collect()
    }

    /// Fills `model`, if the bytes are those of a model of its shape.
    pub(super) fn decode(bytes: &[u8], mut model: Model) -> Option<Self> {
        let (requests, rest) = bytes.strip_prefix(TAG)?.split_first_chunk()?;
        let (oldest, rest) = rest.split_first_chunk()?;
        let (numbers, []) = rest.as_chunks() else { return None };
        let mut numbers = numbers.iter().map(|bytes| f32::from_le_bytes(*bytes));
        for parameter in model.parameters() {
            *parameter = numbers.next().filter(|it| it.abs() < LARGEST)?;
        }
        let [requests, oldest] = [requests, oldest].map(|it| u64::from_le_bytes(*it));
        let requests = requests.min(u32::MAX.into());
        numbers.next().is_none().then_some(Self { model, requests, oldest })
    }
}
