//! A weight that two pipeline stages share, as a tied embedding is. Each stage has a part of its gradient.

use tensortap_format::entry::Role;

use super::Said;
use super::table::{Site, Table};
use crate::Result;
use crate::model::Numbers;

pub fn join_tied_weights(table: &mut Table, said: &mut Said) -> Result<()> {
    let last = table.entries.values().map(|entry| entry.stage).max().unwrap_or(0);
    let matrices = |stage: usize| {
        let gradients =
            table.entries.iter().filter(move |(site, entry)| site.role == Role::ParameterGrad && entry.stage == stage);
        let weights = gradients.filter_map(|(site, _)| Some((site, table.parameter(&site.call.path, &site.slot)?)));
        weights.filter(|(_, weight)| {
            weight.content.shape.len() > 1 && weight.content.summary.min < weight.content.summary.max
        })
    };
    let copies: Vec<_> = matrices(last).filter(|_| last > 0).collect();
    let tied = matrices(0).filter_map(|(site, weight)| {
        copies.iter().find(|(_, copy)| copy.seems_equal(weight)).map(|&(copy, _)| [site.clone(), copy.clone()])
    });
    for sites in tied.collect::<Vec<[Site; 2]>>() {
        let [Some(first), Some(second)] = sites.each_ref().map(|site| table.entries[site].tensors()) else { continue };
        let sums = first.into_iter().zip(second).map(|(first, second)| Numbers::summed(vec![first, second], 1.0));
        let Some(sums) = sums.collect::<Option<Result<Vec<_>>>>().transpose()? else { continue };
        said.note("the gradients of a weight that two stages share were summed", table.name(&sites[0]));
        for site in &sites {
            table.entries[site].pieces.iter_mut().zip(&sums).for_each(|(piece, sum)| *piece = piece.with(sum.clone()));
        }
        // One process updates it once, under its first name. The other stage's copy is a replica of that.
        let copy = sites[1].weight_name();
        let updates: Vec<_> =
            table.entries.keys().filter(|site| site.is_update() && *site.slot == copy).cloned().collect();
        for update in updates {
            let replicas = table.entries.shift_remove(&update).map(|entry| entry.pieces).unwrap_or_default();
            if let Some(first) = table.entries.get_mut(&Site { slot: sites[0].weight_name().into(), ..update }) {
                first.pieces.extend(replicas);
            }
        }
    }
    Ok(())
}
