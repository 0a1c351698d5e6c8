//! Paired, alternating rounds, so that a machine's drift hits both sides alike.

use std::{array, time::Instant};

use kvrack_backend::Result;
use rustix::time::{ClockId, clock_gettime};

/// What one piece of work cost in each round: kvrack, and then the baseline.
#[derive(Default)]
pub(super) struct Costs(pub(super) Vec<(f64, f64)>);

/// Runs both sides once to warm up, and then `rounds` times, taking turns to go first. A round
/// gives the costs of `N` pieces of work.
pub(super) async fn paired<const N: usize>(
    rounds: u16,
    mut ours: impl AsyncFnMut() -> Result<[f64; N]>,
    mut baseline: impl AsyncFnMut() -> Result<[f64; N]>,
) -> Result<[Costs; N]> {
    ours().await?;
    baseline().await?;
    let mut costs: [Costs; N] = array::from_fn(|_| Costs::default());
    for round in 0..rounds {
        let early = if round % 2 == 1 { Some(baseline().await?) } else { None };
        let ours = ours().await?;
        let baseline = match early {
            Some(baseline) => baseline,
            None => baseline().await?,
        };
        costs
            .iter_mut()
            .zip(ours.into_iter().zip(baseline))
            .for_each(|(all, pair)| all.0.push(pair));
    }
    Ok(costs)
}

/// The seconds that some work took.
pub(super) struct Spent {
    pub(super) wall: f64,
    /// Of all the process's threads, in the kernel too.
    pub(super) cpu: f64,
}

pub(super) async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<(T, Spent)> {
    let cpu = || {
        let time = clock_gettime(ClockId::ProcessCPUTime);
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    let (cpu_before, start) = (cpu(), Instant::now());
    let result = work.await?;
    Ok((result, Spent { wall: start.elapsed().as_secs_f64(), cpu: cpu() - cpu_before }))
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    #[tokio::test]
    async fn sides_take_turns_and_the_warm_up_does_not_count() {
        let calls = Cell::new(0.0);
        let side = async || Ok([calls.replace(calls.get() + 1.0)]);
        let [costs] = super::paired(3, side, side).await.unwrap();
        assert_eq!(costs.0, [(2.0, 3.0), (5.0, 4.0), (6.0, 7.0)]);
    }
}
