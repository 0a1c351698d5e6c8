//! Which models and tenants have metrics of their own.
//!
//! Clients choose those names. So only the first few that a server meets ever become labels, however
//! many come and go.

use std::collections::BTreeSet;

use kvrack_manager::{Status, Usage};

const MAX_LABELS: usize = 64;
const MAX_NAME_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct Labels {
    models: BTreeSet<String>,
    tenants: BTreeSet<String>,
}

impl Labels {
    /// Replaces the rows that have no label with one row, which has only their bytes.
    pub(super) fn bound(&mut self, status: &mut Status) {
        bound(&mut self.models, &mut status.by_model);
        bound(&mut self.tenants, &mut status.by_tenant);
    }
}

fn bound(labels: &mut BTreeSet<String>, rows: &mut Vec<Usage>) {
    let mut others = Usage::default();
    others.name = Usage::OTHERS.into();
    rows.retain(|row| {
        if labels.len() < MAX_LABELS && row.name.len() <= MAX_NAME_BYTES && row.name != others.name
        {
            labels.insert(row.name.clone());
        }
        let has_label = labels.contains(&row.name);
        others.bytes += if has_label { 0 } else { row.bytes };
        has_label
    });
    rows.extend((others.bytes > 0).then_some(others));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tenants_that_come_and_go_add_no_labels_past_the_limit() {
        let (mut labels, mut seen) = (Labels::default(), BTreeSet::new());
        for scrape in 0..10 {
            let mut status = Status::default();
            for tenant in scrape * 20..scrape * 20 + 40 {
                let mut row = Usage::default();
                (row.name, row.bytes) = (tenant.to_string(), 1);
                status.by_tenant.push(row);
            }
            labels.bound(&mut status);
            assert_eq!(status.by_tenant.iter().map(|row| row.bytes).sum::<u64>(), 40);
            seen.extend(status.by_tenant.into_iter().map(|row| row.name));
        }
        assert_eq!(seen.len(), MAX_LABELS + 1);
    }
}
