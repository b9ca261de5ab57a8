//! The routes that nodes, login hosts and other heads call.

use remuda_common::{
    node::doctor::NatsServerFacts,
    protocol::{
        agent::{CheckpointReport, KeptReport, KeptVerdict, UpstreamArtifacts},
        enrollment::{JoinRequest, JoinResponse, LocalUser, ServerInfo, TrustReport},
        heads::{ConnectionSource, Head, HeadFiles, HeadReport, LeaderReply, Roster},
    },
};

use crate::request::{NoContent, Upgrade};

routes! {
    /// The cluster's identity, release and time. Needs no token.
    server_info: GET "/agent/introduction" -> ServerInfo;
    /// Registers a node or a login host. Needs a join token, or an admin's token.
    join: POST "/agent/join" json(JoinRequest) -> JoinResponse;
    /// A fresh NATS credential and the current list of heads, for a machine that has joined.
    renew: GET "/agent/welcome" -> JoinResponse;
    /// Says which authority a machine trusts.
    report_trust: POST "/agent/trust" json(TrustReport) -> NoContent;
    /// The version and the sync setting of each nats-server.
    nats_servers: GET "/agent/bus" -> Vec<NatsServerFacts>;
    /// Carries a local user's connection from a login host.
    relay: GET "/agent/relay" query(LocalUser) -> Upgrade;

    /// The outputs and checkpoints that the calling attempt starts with.
    upstream_artifacts: GET "/agent/inheritance" -> UpstreamArtifacts;
    /// Reports on the calling attempt's checkpoint. Not found if the store lacks a part of it.
    report_checkpoint: POST "/agent/checkpoint" json(CheckpointReport) -> ();
    /// What is to become of the workspace that the calling attempt has left on its node.
    judge_kept_results: GET "/agent/kept-results" -> KeptVerdict;
    /// Reports the upload of the results in that workspace.
    report_kept_results: POST "/agent/kept-results" json(KeptReport) -> ();
    /// Adds a line to the trace of the calling attempt's job.
    add_trace_line: POST "/agent/trace" json(str) -> NoContent;
    /// The node's end of a session that a user has asked for.
    answer_session: GET "/agent/session" -> Upgrade;

    /// The keys and the configuration that a new head needs.
    head_files: GET "/agent/head-files" -> HeadFiles;
    /// Adds a head to the roster.
    join_head: POST "/agent/head" json(Head) -> Roster;
    /// A standby head's heartbeat.
    report_head: POST "/agent/head-report" json(HeadReport) -> LeaderReply;
    /// The list of heads.
    roster: GET "/agent/roster" -> Roster;
    /// Carries a client's connection from a standby head to the leader.
    forward: GET "/agent/forward" query(ConnectionSource) -> Upgrade;
}
