//! Random traffic, against a model that compares each prompt with every record.

use std::collections::HashSet;

use kvrack_manager::Scope;

use crate::rig::*;

/// The longest prefix of `tokens` in any published record that the mock has, with all before it.
fn naive(rig: &Rig, published: &[(&str, Vec<u32>)], salt: &str, tokens: &[u32]) -> usize {
    let held: HashSet<_> = rig.mock.keys().into_iter().collect();
    let matched = |(_, prompt): &(&str, Vec<u32>)| {
        let pages = rig.keys(salt, prompt).iter().take_while(|key| held.contains(key)).count();
        let cached = prompt.iter().take(pages * rig.geometry.page_tokens);
        cached.zip(tokens).take_while(|(one, other)| one == other).count()
    };
    published.iter().filter(|(theirs, _)| *theirs == salt).map(matched).max().unwrap_or(0)
}

#[tokio::test]
async fn every_match_is_the_longest_and_has_the_right_bytes() {
    let (mut inside_pages, mut evicted) = (0, 0);
    for seed in 0..8 {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = [1, 3, 4, 16][seed as usize % 4];
        let rig = Rig::new(size, [10, 200][seed as usize / 4]);
        let (mut manager, mut cache) = rig.open().await;
        let mut published: Vec<(&str, Vec<u32>)> = Vec::new();
        for step in 0..120 {
            let salt = ["a", "b"][random.usize(..2)];
            let mut tokens = random.choice(&published).map_or(Vec::new(), |it| it.1.clone());
            tokens.truncate(random.usize(..=tokens.len() + 3).min(20));
            tokens.extend((0..random.usize(..7)).map(|_| random.u32(..3)));

            manager.flush().await.unwrap();
            let expected = naive(&rig, &published, salt, &tokens);
            let mut sequence = find(&cache, salt, &tokens).await;
            assert_eq!(sequence.len(), expected, "seed {seed}, step {step}: {tokens:?}");
            inside_pages += usize::from(!expected.is_multiple_of(size) && expected < tokens.len());

            compute(rig.geometry, &mut sequence, salt, &tokens);
            check(rig.geometry, &sequence, salt);
            tokens.truncate(random.usize(..=3 * tokens.len()));
            sequence.publish(tokens.len()).await.unwrap();
            drop(sequence);
            published.push((salt, tokens));
            match random.u32(..40) {
                0 => manager.clear(Scope::Tenant(salt.into())).await.unwrap(),
                1..4 => {
                    evicted += manager.status().await.unwrap().tiers[0].evicted_chunks;
                    manager.close().await.unwrap();
                    (manager, cache) = rig.open().await;
                }
                _ => {}
            }
        }
    }
    assert!(inside_pages > 100 && evicted > 100, "{inside_pages}, {evicted}");
}
