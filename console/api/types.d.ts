// The parts of the API's objects that the console reads. /openapi.json has them in full.

interface Problem {
  code: string;
  detail: string;
  retryable: boolean;
}

interface Operation {
  id: string;
  state: "pending" | "running" | "succeeded" | "failed";
  result: unknown;
  error: Problem | null;
}

interface Policy {
  allow: string[];
  deny: string[];
  passthrough: string[];
  inject: Injection[];
  ask?: string[];
  ask_timeout_s?: number;
  requests?: RequestRule[];
  git?: GitGrant[];
}

interface Injection {
  host: string;
  aws?: { secret: string; services: string[] };
  ssh?: { user: string; secret: string; host_key: string };
  methods?: string[];
  path_prefix?: string;
}

interface RequestRule {
  host: string;
  methods?: string[];
  path_prefix?: string;
  action: "allow" | "ask" | "deny";
}

interface GitGrant {
  host: string;
  repository: string;
  push?: string[];
  delete?: boolean;
}

interface Approval {
  id: string;
  sandbox_id: string;
  sandbox_name: string | null;
  host: string;
  port: number;
  /** Null for a connection, as are the next two. */
  method: string | null;
  path: string | null;
  query: string | null;
  websocket: boolean;
  expires_at: string;
}

interface Sandbox {
  id: string;
  name: string | null;
  state: "starting" | "running" | "pausing" | "paused" | "failed";
  reason: string | null;
  generation: number;
  template: string;
  volumes: { name: string; path: string; read_only: boolean }[];
  vcpus: number;
  memory_mib: number;
  disk_mib: number;
  vmm: string;
  node: string;
  metadata: Record<string, string>;
  network: Policy;
  timeout_s: number;
  on_timeout: string;
  on_crash: string;
  idle_timeout_s: number;
  auto_resume: boolean;
  paused_retention_s: number;
  checkpoint_interval_s: number;
  undo: boolean;
  checkpoint_id: string | null;
  kept_checkpoint_id: string | null;
  created_at: string;
  expires_at: string | null;
}

interface Metrics {
  measured_at: string;
  vcpus: number;
  cpu_seconds: number;
  memory_total_bytes: number;
  memory_used_bytes: number;
  disk_total_bytes: number;
  disk_used_bytes: number;
}

interface Checkpoint {
  id: string;
  name: string | null;
  note: string | null;
  parent_id: string | null;
  sandbox_id: string;
  automatic: boolean;
  cause: string;
  has_memory: boolean;
  stored_bytes: number;
  created_at: string;
  /** Only in a cluster. */
  replicated?: boolean;
}

interface Step {
  n: number;
  kind: "command" | "code" | "file";
  summary: string;
  key_id: string | null;
  sandbox_id: string;
  started_at: string;
  ended_at: string | null;
  exit_code: number | null;
  timed_out: boolean;
  changed: boolean;
  checkpoint_id: string | null;
  can_undo: boolean;
  outside: Outside[];
  outside_truncated: boolean;
  undone: boolean;
  /** Only from the GET of one step. */
  output?: string;
}

interface Outside {
  host: string;
  port: number;
  method: string | null;
  path: string | null;
  volume?: string;
}

interface Undone {
  sandbox: Sandbox;
  undone: number[];
  outside: Outside[];
  outside_truncated: boolean;
  memory_at: string;
}

interface Diff {
  added: string[];
  changed: string[];
  removed: string[];
  truncated: boolean;
}

interface Exit {
  exit_code: number;
  timed_out: boolean;
  out_of_memory?: boolean;
}

interface Command {
  id: string;
  cmd: string[];
  user: string;
  pty: boolean;
  started_at: string;
  exit: Exit | null;
}

interface FileInfo {
  name: string;
  path: string;
  type: "file" | "directory" | "symlink" | "other";
  size: number;
  mode: number;
  modified_at: string;
  link_target: string | null;
}

interface Decision {
  time: string;
  kind: string;
  host: string;
  port: number | null;
  allowed: boolean;
  reason: string;
  allow: string | null;
  detail: string;
}

interface Template {
  name: string;
  shared: boolean;
  id: string;
  user: string;
  vcpus: number;
  memory_mib: number;
  disk_mib: number;
  stored_bytes: number;
  created_at: string;
}

type BuildEvent =
  | { kind: "step"; number: number; total: number; summary: string }
  | { kind: "cached" }
  | { kind: "download"; bytes: number; total: number }
  | { kind: "output"; line: string }
  | { kind: "note"; message: string };

/** A stretch of a log that may grow. */
interface Stretch<T> {
  items: T[];
  next_cursor: string | null;
  missed: number;
}

interface Secret {
  name: string;
  hosts: string[] | null;
  version: number;
  updated_at: string;
}

interface NodeInfo {
  name: string;
  /** Only in a cluster. */
  state?: "ready" | "draining" | "drained" | "lost";
  vmm: string;
  vmm_version: string;
  cpu: string;
  vms: number;
  memory_reserved_mib: number;
  memory_capacity_mib: number;
  standbys: number;
}

type Role = "owner" | "member" | "viewer";

interface Key {
  id: string;
  name: string | null;
  project_id: string;
  admin: boolean;
  role: Role;
  sandbox_id: string | null;
  created_by: string | null;
  created_at: string;
  expires_at: string | null;
}

interface CreatedKey extends Key {
  key: string;
}

type Resource = "sandboxes" | "memory_mib" | "storage_mib";

interface Project {
  id: string;
  name: string;
  quotas: Record<Resource, number | null>;
  used: Record<Resource, number> | null;
  created_at: string;
}

/** `Event` is the browser's. */
interface Change {
  id: string;
  type: string;
  time: string;
  project_id: string | null;
  sandbox_id: string | null;
  key_id: string | null;
  data: Record<string, unknown>;
}

interface UsagePeriod {
  from: string;
  running_seconds: number;
  cpu_seconds: number;
  memory_mib_seconds: number;
  storage_mib_seconds: number;
  egress_bytes: number;
}

interface StorageItem {
  kind: string;
  id: string | null;
  name: string | null;
  sandbox_id: string | null;
  bytes: number;
  frees_bytes: number;
}

interface StorageUse {
  used_bytes: number;
  quota_bytes: number | null;
  items: StorageItem[];
}

interface Prunable {
  items: Checkpoint[];
  frees_bytes: number;
}
