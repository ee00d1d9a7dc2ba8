// The images among what a person drops.
const IMAGE = /^[^.].*\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|hei[cf])$/i;

export const MOST_FILES = 100;

// By its path, since two folders may each have a 1.jpg.
const named = (entry) => new Promise((done) => entry.file((file) => done(new File([file], entry.fullPath.slice(1))), () => done(null)));

async function* within(folder) {
  const reader = folder.createReader();
  const entries = [];
  for (let more; (more = await new Promise((done) => reader.readEntries(done, () => done([])))).length; ) {
    entries.push(...more);
  }
  for (const entry of entries.sort((one, two) => one.name.localeCompare(two.name, "en", { numeric: true }))) {
    if (entry.isFile && IMAGE.test(entry.name)) yield await named(entry);
    else if (entry.isDirectory && !/^(\.|__MACOSX)/.test(entry.name)) yield* within(entry);
  }
}

// It stops at one more than the console takes.
export async function dropped({ items }) {
  // The items can be read only while their event lasts.
  const given = [...items].map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const files = [];
  for (const [entry, single] of given) {
    for await (const file of entry?.isDirectory ? within(entry) : [single]) {
      if (file && files.push(file) > MOST_FILES) return files;
    }
  }
  return files;
}
