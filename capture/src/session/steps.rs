//! Opening and ending a step. The claim and the writer come with the first step that needs them.

use std::io;
use std::sync::Arc;

use tensortap_format::entry::{Header, Rank, Step};
use tensortap_format::layout::ATB_LEVEL;

use super::{Session, State};
use crate::claim::Claim;
use crate::config::{Config, spelling};
use crate::payloads::SentPayloads;
use crate::step::OpenStep;
use crate::writer::{Message, Writer};

impl Session {
    pub(super) fn open_step(&self, state: &mut State) {
        self.reload_config(state);
        if state.open.is_none()
            && let Err(error) = self.try_open_step(state)
            && !std::mem::replace(&mut state.told_of_failure, true)
        {
            let path = state.config.dump_path.display();
            tracing::error!("cannot write to {path}: {error}. The program goes on, and nothing is recorded");
        }
    }

    fn try_open_step(&self, state: &mut State) -> io::Result<()> {
        let config = state.config.clone();
        // Claimed even if nothing is selected: what an earlier run left must not pass for this run's.
        let claim = match state.claim.clone().filter(|claim| claim.rank() == state.rank) {
            Some(claim) => claim,
            None => state.claim.insert(Arc::new(self.claim(state.rank)?)).clone(),
        };
        if !state.selects(self.step()) {
            return Ok(());
        }
        let writer = match state.writer.clone() {
            Some(writer) => writer,
            None => state.writer.insert(Arc::new(Writer::spawn(&config, &self.course, self.symbols.clone())?)).clone(),
        };
        if writer.is_out_of_budget() {
            return Ok(());
        }
        let header = Header {
            step: self.step(),
            rank: state.rank,
            world_size: state.world_size,
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            pid: std::process::id(),
            opened_at: self.opened_at,
            level: self.course.tokens().map_or_else(|| spelling(config.level), |_| ATB_LEVEL.into()),
            task: spelling(config.task),
            filtered: config.is_filtered() || self.course.tokens().is_some_and(|tokens| tokens.filtered),
            writer_version: env!("CARGO_PKG_VERSION").into(),
        };
        let sent = std::mem::take(&mut state.sent);
        let sent = if writer.take_payload_loss() { SentPayloads::default() } else { sent };
        writer.send_now(Message::BeginStep(Box::new(header), claim));
        let (symbols, memo) = (self.symbols.clone(), state.memo.clone());
        state.open = Some(OpenStep::new(config, &self.course, writer, symbols, memo, state.next_call, sent));
        Ok(())
    }

    fn claim(&self, rank: Rank) -> io::Result<Claim> {
        let root = &self.first_config.dump_path;
        match self.course.tokens().and_then(|tokens| tokens.folder.as_ref()) {
            Some(folder) => Claim::take_own(root, folder, rank),
            None => Claim::take(root, rank),
        }
    }

    pub(super) fn end_step(&self, state: &mut State) {
        let Some(ended) = state.open.take().map(OpenStep::end) else { return };
        if state.recorded_steps == 0 {
            for name in &ended.unmatched {
                tracing::warn!("\"{name}\" in the config matched no record in step {}", self.step());
            }
            if ended.selected_calls == 0 && ended.unmatched.is_empty() {
                tracing::warn!("nothing was recorded in step {}: no call ran while capture was on", self.step());
            }
        }
        (state.next_call, state.sent) = (ended.next_call, ended.sent.for_next_step(self.course.weight_memory()));
        state.recorded_steps += 1;
    }

    fn reload_config(&self, state: &mut State) {
        if self.first_config.dump_enable.is_none() {
            return;
        }
        let version = self.source.modified();
        if std::mem::replace(&mut state.config_version, version) != version {
            match self.source.load() {
                Ok(config) => state.config = Arc::new(config),
                Err(error) => tracing::warn!("{error}. The previous config stays in force"),
            }
        }
    }
}

pub(super) fn warn_of_nothing_recorded(state: &State, step: Step) {
    let Config { ranks, steps, dump_enable, .. } = &*state.config;
    let (rank, world_size) = (state.rank, u64::from(state.world_size.max(1)));
    if ranks.contains(rank.0.into()) {
        match dump_enable {
            Some(false) => tracing::warn!("nothing was recorded: \"dump_enable\" is false"),
            _ => tracing::warn!("nothing was recorded: \"step\" is {steps}, and the run ended at step {step}"),
        }
    } else if ranks.lowest() >= world_size {
        tracing::warn!("nothing was recorded: \"rank\" is {ranks}, and this is rank {rank} of {world_size}");
    }
}
