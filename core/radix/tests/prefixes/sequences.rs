//! What a live sequence can and cannot do.

use kvrack_backend::{ErrorKind, Result};
use kvrack_manager::Scope;
use kvrack_radix::{Dtype, Sequence};

use crate::rig::*;

/// Of the last `tokens` tokens in layer 1, with 4 heads.
fn attention(sequence: &Sequence, tokens: usize) -> Vec<f32> {
    let queries: Vec<_> = (0..tokens * 4 * 3).map(|at| (at as f32).sin() * 4.0).collect();
    let mut out = vec![f32::NAN; queries.len()];
    sequence.attend(1, &queries, 4, &mut out).unwrap();
    out
}

#[tokio::test]
async fn attention_through_reused_pages_equals_that_through_fresh_ones() {
    for dtype in [Dtype::F32, Dtype::Bf16, Dtype::F16] {
        let mut rig = Rig::new(8, 64);
        rig.geometry.dtype = dtype;
        let (manager, cache) = rig.open().await;
        let tokens = [prompt(21), vec![7; 9]].concat();
        let mut fresh = find(&cache, SALT, &tokens).await;
        serve(&cache, &prompt(23)).await;
        manager.flush().await.unwrap();
        let mut reused = find(&cache, SALT, &tokens).await;
        assert_eq!((fresh.len(), reused.len()), (0, 21));
        for (end, step) in [(29, 8), (30, 1)] {
            compute(rig.geometry, &mut fresh, SALT, &tokens[..end]);
            compute(rig.geometry, &mut reused, SALT, &tokens[..end]);
            assert_eq!(attention(&reused, step), attention(&fresh, step));
        }
    }
}

#[tokio::test]
async fn each_query_head_attends_to_the_values_of_its_own_kv_head_and_layer() {
    let mut rig = Rig::new(2, 64);
    rig.geometry.dtype = Dtype::F32;
    let (_manager, cache) = rig.open().await;
    serve(&cache, &prompt(3)).await;
    let (sequence, mut out) = (find(&cache, SALT, &prompt(3)).await, [0.0; 12]);
    // A query of zeros weighs all tokens alike.
    sequence.attend(1, &[0.0; 12], 4, &mut out).unwrap();
    let values = rows(rig.geometry, SALT, &prompt(3), 1, 1);
    for (at, out) in out.into_iter().enumerate() {
        let mean = values.iter().skip(at / 6 * 3 + at % 3).step_by(6).sum::<f32>() / 3.0;
        assert!((out - mean).abs() < 1e-5, "{at}: {out}, {mean}");
    }
}

#[tokio::test]
async fn a_sequence_outlives_its_records_and_can_publish_them_again() {
    let rig = Rig::new(4, 4);
    let (manager, cache) = rig.open().await;
    serve(&cache, &prompt(11)).await;
    manager.flush().await.unwrap();
    let mut sequence = find(&cache, SALT, &prompt(10)).await;
    assert!(rig.mock.keys().into_iter().all(|key| rig.mock.damage(key)));
    manager.verify(|_, _| {}).await.unwrap();
    assert_eq!(matched(&cache, &prompt(10)).await, 0);

    compute(rig.geometry, &mut sequence, SALT, &prompt(14));
    assert_eq!(sequence.publish(14).await, Ok(14));
    assert_eq!(matched(&cache, &prompt(14)).await, 14);
    manager.close().await.unwrap();
    check(rig.geometry, &sequence, SALT);
    assert_eq!(sequence.publish(14).await.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn a_prompt_that_is_larger_than_the_cache_is_published_as_far_as_it_fits() {
    let rig = Rig::new(4, 2);
    let (_manager, cache) = rig.open().await;
    let mut sequence = find(&cache, SALT, &[]).await;
    compute(rig.geometry, &mut sequence, SALT, &prompt(14));
    assert_eq!(sequence.publish(14).await, Ok(8));
    assert_eq!(matched(&cache, &prompt(14)).await, 8);
}

#[tokio::test]
async fn a_sequence_from_before_a_clear_brings_nothing_back() {
    let (manager, cache) = Rig::new(4, 64).open().await;
    serve(&cache, &prompt(6)).await;
    let sequence = find(&cache, SALT, &prompt(6)).await;
    manager.clear(Scope::Tenant(SALT.into())).await.unwrap();
    assert_eq!(sequence.publish(6).await, Ok(0));
    assert_eq!(
        (matched(&cache, &prompt(6)).await, manager.status().await.unwrap().tiers[0].chunks),
        (0, 0)
    );
    serve(&cache, &prompt(6)).await;
}

#[tokio::test]
async fn rows_that_were_never_written_are_neither_attended_to_nor_published() {
    fn refuses<T: std::fmt::Debug>(result: Result<T>, problem: &str) {
        let error = result.unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains(problem), "{error}");
    }
    let rig = Rig::new(4, 64);
    let (_manager, cache) = rig.open().await;
    let (mut sequence, mut out) = (find(&cache, SALT, &[]).await, [0.0; 6]);
    refuses(sequence.write(0, &[0.0; 6], &[0.0; 6]), "extend the sequence");
    compute(rig.geometry, &mut sequence, SALT, &prompt(2));
    sequence.extend(&[7]).unwrap();
    refuses(sequence.write(0, &[0.0; 5], &[0.0; 5]), "give 6 of each");
    refuses(sequence.write(0, &[0.0; 6], &[]), "give 6 of each");
    refuses(sequence.write(2, &[0.0; 6], &[0.0; 6]), "no layer 2");
    sequence.write(0, &[0.0; 6], &[0.0; 6]).unwrap();
    sequence.attend(0, &[0.0; 6], 2, &mut out).unwrap();
    for (queries, heads) in [(6, 0), (6, usize::MAX), (5, 2), (24, 2)] {
        refuses(sequence.attend(0, &vec![0.0; queries], heads, &mut vec![0.0; queries]), "");
    }
    refuses(sequence.attend(1, &[0.0; 6], 2, &mut out), "layer 1 has the rows of 2 tokens");
    refuses(sequence.publish(3).await, "layer 1 has the rows of 2 tokens");
    refuses(sequence.publish(4).await, "4 are needed");
    assert_eq!(sequence.publish(2).await, Ok(2));
}
