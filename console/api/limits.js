// The API's ranges, so that a form can state one before it sends anything. A test compares them
// with the OpenAPI document.

/** @satisfies {Record<string, [least: number, most: number]>} */
export const RANGES = {
  vcpus: [1, 32],
  memory_mib: [256, 65536],
  disk_mib: [1024, 262144],
  count: [1, 100],
};
