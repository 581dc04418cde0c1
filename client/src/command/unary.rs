//! Commands that need no stream. Each is sent as a unary call.

use std::time::Duration;

use crate::command::{Command, Signal, Transfer, Wait, into_durations, into_word, into_words};
use crate::{Address, Client, Launch, Quorum, Result, Satisfied};

impl Client {
    /// Copies within or between chips. The transfers run in any order.
    pub async fn copy(&self, transfers: &[Transfer<'_>]) -> Result<()> {
        Command::copy(transfers).call(self).await.map(drop)
    }

    /// Runs a kernel to its end.
    pub async fn launch(&self, launch: Launch) -> Result<()> {
        Command::from(launch).call(self).await.map(drop)
    }

    /// Runs a kernel, and returns the device's time for each run.
    pub async fn time(&self, launch: Launch) -> Result<Vec<Duration>> {
        into_durations(Command::from(launch.timed()).call(self).await?)
    }

    pub async fn signal(&self, signal: Signal<'_>) -> Result<()> {
        Command::from(signal).call(self).await.map(drop)
    }

    /// Copies, and raises the signal once the copies have completed.
    pub async fn put_signal(&self, transfers: &[Transfer<'_>], signal: Signal<'_>) -> Result<()> {
        Command::put_signal(transfers, signal).call(self).await.map(drop)
    }

    /// Returns the value that satisfied the wait.
    pub async fn wait(&self, wait: Wait<'_>) -> Result<i32> {
        into_word(Command::from(wait).call(self).await?)
    }

    /// Waits for any, or for all, of several conditions. Returns the satisfied conditions.
    pub async fn wait_many(&self, quorum: Quorum, waits: &[Wait<'_>]) -> Result<Vec<Satisfied>> {
        into_words(Command::wait_many(waits, quorum).call(self).await?)
    }

    /// Returns the conditions that are true now. The list may be empty.
    pub async fn test(&self, conditions: &[Wait<'_>]) -> Result<Vec<Satisfied>> {
        into_words(Command::test(conditions).call(self).await?)
    }

    /// Reads a signal word.
    pub async fn fetch(&self, word: impl Into<Address<'_>>) -> Result<i32> {
        into_word(Command::fetch(word.into()).call(self).await?)
    }
}
