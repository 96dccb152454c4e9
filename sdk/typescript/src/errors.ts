import type { Api } from "./types.js";

/** The base of all that this package throws. */
export class WarrenError extends Error {
  override name = this.constructor.name;
}

/** No server was found, or it did not answer in the time for retries. */
export class Unreachable extends WarrenError {}

/** From `Result.check`. */
export class CommandFailed extends WarrenError {
  constructor(
    message: string,
    readonly exitCode: number,
    readonly stdout: string,
    readonly stderr: string,
  ) {
    super(message);
  }
}

/** A refusal, or a failed operation. */
export class ApiError<Code extends Api["Code"] = Api["Code"]> extends WarrenError {
  readonly code: Code;
  readonly status: number;
  readonly retryable: boolean;

  constructor(problem: { code: Code; detail: string; status: number; retryable: boolean }) {
    super(problem.detail);
    this.code = problem.code;
    this.status = problem.status;
    this.retryable = problem.retryable;
  }
}

/** Whether this is the API's error with one of these codes. */
export function hasCode<Code extends Api["Code"]>(
  error: unknown,
  ...codes: Code[]
): error is ApiError<Code> {
  return error instanceof ApiError && (codes as string[]).includes(error.code);
}

/** For `catch`: passes over errors with these codes. */
export function ignoring(...codes: Api["Code"][]): (error: unknown) => void {
  return (error) => {
    if (!hasCode(error, ...codes)) throw error;
  };
}
