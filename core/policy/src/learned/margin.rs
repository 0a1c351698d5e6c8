//! How much worse than the least recently used chunk another must look, to be evicted in its place.
//!
//! Predictions have noise, and evicting by noise loses hits. So the margin is wide at first. It
//! narrows as the policy proves to hit more than `lru` would, and widens without end if it hits less.

/// The ratio of the two worths while neither policy leads.
const AT_FIRST: f32 = 4.0;
/// A result counts for about as long as it takes to replace all chunks of the tier this many times.
const TURNOVERS: f32 = 16.0;

#[derive(Default)]
pub(super) struct Margin {
    /// The sum of each request's lead over `lru`, in chunks, and the sum of their squares.
    lead: f32,
    squares: f32,
}

impl Margin {
    /// Counts a request that has hit so many chunks more than `lru`, and has replaced this `share`
    /// of the tier.
    pub(super) fn count(&mut self, lead: f32, share: f32) {
        let fade = (-share / TURNOVERS).exp();
        self.lead = self.lead * fade + lead;
        self.squares = self.squares * fade * fade + lead * lead;
    }

    pub(super) fn ratio(&self) -> f32 {
        let deviations = self.lead / (self.squares.sqrt() + 1.0);
        1.0 + (AT_FIRST - 1.0) * (-deviations).min(20.0).exp()
    }
}
