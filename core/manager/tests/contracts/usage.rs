//! The status has bytes and hits for each model and each tenant.

use kvrack_manager::{Chain, Namespace, Scope, Usage};

use crate::rig::*;

fn prompt(model: &str, salt: &str, chunks: usize) -> Chain {
    chain_in(&Namespace::builder(model).chunk_tokens(2).salt(salt).build().unwrap(), 1, chunks)
}

/// Pages, and the tokens that were looked up, found and loaded.
fn figures(row: &Usage) -> [u64; 4] {
    [row.bytes / PAGE as u64, row.looked_up_tokens, row.hit_tokens, row.loaded_tokens]
}

#[tokio::test(start_paused = true)]
async fn models_are_listed_by_name_for_as_long_as_they_have_chunks() {
    let (rig, tiers) = (Rig::new(), [cpu(MIB), slow(MIB)]);
    let manager = rig.open(&tiers).await;
    put(&manager, &prompt("large", "", 3), PAGE).await;
    put(&manager, &prompt("small", "a secret", 1), PAGE).await;
    get(&manager, &prompt("large", "", 5), PAGE).await;
    hits(&manager, &prompt("small", "a secret", 1)).await;
    pass(1).await;
    let now = status(&manager);
    for rows in [&now.by_model, &now.by_tenant] {
        assert_eq!(Vec::from_iter(rows.iter().map(figures)), [[6, 10, 6, 6], [2, 2, 2, 0]]);
    }
    assert_eq!([&now.by_model[1].name, &now.by_tenant[0].name], ["small", "(no salt)"]);
    assert!(!format!("{now:?}").contains("secret"));
    manager.close().await.unwrap();

    let manager = rig.open(&tiers).await;
    manager.clear(Scope::Model("large".into())).await.unwrap();
    let models = status(&manager).by_model;
    assert_eq!(
        Vec::from_iter(models.iter().map(|it| (&*it.name, figures(it)))),
        [("small", [1, 0, 0, 0])]
    );
}

#[tokio::test(start_paused = true)]
async fn any_number_of_tenants_gives_a_bounded_list_that_adds_up() {
    let rig = Rig::new();
    let manager = rig.open(&[cpu(16 * MIB)]).await;
    for tenant in 0..2500 {
        let prompt = prompt("m", &tenant.to_string(), if tenant == 7 { 9 } else { 1 });
        put(&manager, &prompt, PAGE).await;
        get(&manager, &prompt, PAGE).await;
    }
    let now = status(&manager);
    assert_eq!((now.by_tenant.len(), figures(&now.by_tenant[0])[0]), (65, 9));
    assert_eq!(now.by_tenant[64].name, Usage::OTHERS);
    let sums = [0, 1, 2, 3].map(|at| now.by_tenant.iter().map(|it| figures(it)[at]).sum::<u64>());
    assert_eq!((sums, figures(&now.by_model[0])), ([2508, 5016, 5016, 5016], sums));
}
