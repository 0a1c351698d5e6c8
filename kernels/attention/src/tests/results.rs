//! Every kernel against the f64 answer. Values are within ±1, so tolerances are absolute.

use fastrand::Rng;

use super::{DTYPES, case::Case, kernels};
use crate::{Dtype, Shape};

const ROUNDING: f64 = 3e-6;

/// For each format, a shape that decodes, one that decodes several tokens, and one that prefills.
fn shapes() -> impl Iterator<Item = Shape> {
    DTYPES
        .into_iter()
        .flat_map(|dtype| [1, 2, 41].map(|tokens| Shape::new(tokens, 6, 2, 40, dtype)))
}

#[test]
fn random_shapes_match_the_definition() {
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let (kv_heads, group) = (rng.usize(1..=3), rng.choice([1, 2, 3, 4, 5, 7, 8]).unwrap());
        let dim =
            if rng.bool() { rng.usize(1..70) } else { rng.choice([32, 64, 80, 128]).unwrap() };
        let sequence = [1, rng.usize(2..6), rng.usize(6..50)][rng.usize(..3)];
        let mut shape =
            Shape::new(sequence, kv_heads * group, kv_heads, dim, DTYPES[rng.usize(..3)]);
        shape.scale *= rng.choice([1.0, 1.0, 0.3, -1.0, 0.0]).unwrap();
        let context = |_| sequence + [0, rng.usize(..40), rng.usize(..300)][rng.usize(..3)];
        let contexts: Vec<_> = (0..=seed % 3).map(context).collect();
        assert!(Case::new(rng, shape, &contexts).check(ROUNDING).iter().all(|x| x.is_finite()));
    }
}

#[test]
fn contexts_that_end_at_the_edge_of_a_tile_or_a_span_match() {
    let contexts = [41, 63, 64, 65, 127, 128, 129, 168, 169, 1023, 1024, 1025, 2049];
    for shape in shapes() {
        Case::new(&mut Rng::with_seed(1), shape, &contexts).check(ROUNDING);
    }
}

#[test]
fn a_long_prefill_and_a_group_wider_than_a_panel_match() {
    for (sequence, heads, kv_heads) in [(700, 6, 2), (5, 71, 1), (1, 71, 1)] {
        let shape = Shape::new(sequence, heads, kv_heads, 9, Dtype::Bf16);
        Case::new(&mut Rng::with_seed(2), shape, &[sequence + 3]).check(ROUNDING);
    }
}

#[test]
fn tables_may_repeat_and_share_addresses() {
    for shape in shapes() {
        let rng = &mut Rng::with_seed(3);
        let mut case = Case::new(rng, shape, &[50, 200]);
        let few = case.tables[0][..7].to_vec();
        case.tables[1].fill_with(|| few[rng.usize(..7)]);
        case.check(ROUNDING);
    }
}

#[test]
fn scores_far_beyond_the_range_of_exp_match() {
    for mut shape in shapes() {
        // Scores reach ±1,000, where an f32 is exact to 1e-4.
        shape.scale = 40.0;
        Case::new(&mut Rng::with_seed(4), shape, &[50, 1100]).check(1e-3);
    }
}

#[test]
fn scores_that_are_all_far_below_zero_still_share_the_weight() {
    for shape in shapes() {
        let rng = &mut Rng::with_seed(5);
        let mut case = Case::new(rng, shape, &[1100]);
        case.queries.fill(-1000.0);
        for address in case.tables[0].clone() {
            case.write(address, |side| if side == 0 { 1.0 } else { rng.f32() });
        }
        case.check(ROUNDING);
    }
}

#[test]
fn a_nan_reaches_only_the_queries_that_see_it() {
    for shape in shapes() {
        for (bad_side, token) in
            [(0, shape.sequence / 2), (1, shape.sequence / 2), (1, shape.sequence - 1)]
        {
            let mut case = Case::new(&mut Rng::with_seed(6), shape, &[140]);
            let address = case.tables[0][140 - shape.sequence + token];
            case.write(address, |side| if side == bad_side { f32::NAN } else { 0.5 });
            let first = case.check(ROUNDING).iter().position(|x| x.is_nan());
            assert_eq!(first, Some(token * shape.heads * shape.head_dim));
        }
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let pools = [1, 5].map(|n| rayon::ThreadPoolBuilder::new().num_threads(n).build().unwrap());
    for shape in shapes() {
        let case = Case::new(&mut Rng::with_seed(7), shape, &[3000, 90]);
        let [one, five] = pools.each_ref().map(|pool| pool.install(|| case.run(&*kernels()[0])));
        assert!(one == five, "{shape:?}");
    }
}
