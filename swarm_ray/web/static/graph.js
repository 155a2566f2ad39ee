// The task graph view. Zoomed out, a task is a coloured rectangle; zooming in adds its name, then its caption.

const MIN_SCALE_FOR_NAMES = 0.36;
const MIN_SCALE_FOR_CAPTIONS = 0.62;
const MAX_PAINTED_EDGES = 4000;
const STATUS_ICONS = {
  completed: new Path2D("M-3.2 .2l2.2 2.3 4.2-4.8"),
  failed: new Path2D("M-2.6-2.6l5.2 5.2m0-5.2l-5.2 5.2"),
  running: new Path2D("M-1.6-2.6l4 2.6-4 2.6z"),
  skipped: new Path2D("M-3 0h6"),
};

class Graph extends CanvasView {
  layout = computeLayout([]);
  /** Null until the user pans or zooms. While null, the whole graph is kept in view. */
  userCamera = null;

  get camera() {
    const { x, y, width, height } = this.layout.box;
    const scale = Math.min(1.15, (this.width - 40) / width, (this.height - 40) / height);
    return this.userCamera ?? { x, y, scale: Math.max(scale, 0.005) };
  }

  updateLayout() {
    this.layout = computeLayout([...tasks.values()]);
  }

  fitToContent() {
    this.userCamera = null;
  }

  pan(dx, dy) {
    const { x, y, scale } = this.camera;
    this.userCamera = { x: x - dx / scale, y: y - dy / scale, scale };
  }

  zoom(factor, px, py) {
    const [x, y] = this.#toWorldCoordinates(px, py);
    this.userCamera = { x, y, scale: clamp(this.camera.scale * factor, 0.005, 2.5) };
    this.pan(px - this.width / 2, py - this.height / 2);
  }

  /** Bring a task into view, large enough to read. */
  revealTask(name) {
    const node = this.layout.nodes.get(name);
    const { scale } = this.camera;
    if (node && (scale < MIN_SCALE_FOR_NAMES || !this.#createVisibilityTest(-NODE.width / 2)(node, node))) {
      this.userCamera = { x: node.x, y: node.y, scale: Math.max(scale, 0.8) };
    }
  }

  findTaskAt(px, py) {
    const [x, y] = this.#toWorldCoordinates(px, py);
    for (const node of this.layout.nodes.values()) {
      if (Math.abs(node.x - x) < NODE.width / 2 && Math.abs(node.y - y) < NODE.height / 2) {
        const task = tasks.get(node.name);
        return { name: node.name, tooltip: joinWithDots(task.claims.length && task.status, formatTaskCaption(task)) };
      }
    }
  }

  /** Select the next task: along an edge for left and right, or else the nearest task in that direction. */
  handleArrowKey(dx, dy) {
    const visibleNodes = [...this.layout.nodes.values()].filter((node) => matchesFilter(tasks.get(node.name)));
    const selectedNode = this.layout.nodes.get(ui.task);
    if (!selectedNode) return visibleNodes.length && selectTask(visibleNodes[0].name, true);
    const adjacentNodes = dx ? (dx > 0 ? selectedNode.children : selectedNode.parents) : [];
    const candidates = adjacentNodes.length
      ? adjacentNodes
      : visibleNodes.filter(({ x, y }) => (x - selectedNode.x) * dx + (y - selectedNode.y) * dy > 1);
    const getDistance = ({ x, y }) => Math.abs(x - selectedNode.x) * (dy ? 20 : 1) + Math.abs(y - selectedNode.y);
    if (candidates.length)
      selectTask(candidates.reduce((a, b) => (getDistance(b) < getDistance(a) ? b : a)).name, true);
  }

  paint(context) {
    const { x, y, scale } = this.camera;
    if (!tasks.size) {
      context.textAlign = "center";
      return this.drawText("No tasks yet.", this.width / 2, this.height / 2, this.width, colours.soft, 13);
    }
    context.translate(this.width / 2, this.height / 2);
    context.scale(scale, scale);
    context.translate(-x, -y);
    context.lineCap = context.lineJoin = "round";
    const isVisible = this.#createVisibilityTest(NODE.width);
    this.#paintEdges(
      this.layout.edges.filter(({ from, to }) => isVisible(from, to)),
      scale,
    );
    for (const node of this.layout.nodes.values()) {
      if (isVisible(node, node))
        (scale < MIN_SCALE_FOR_NAMES ? this.#paintCompactNode : this.#paintCard).call(this, node, scale);
    }
  }

  #toWorldCoordinates(px, py) {
    const { x, y, scale } = this.camera;
    return [x + (px - this.width / 2) / scale, y + (py - this.height / 2) / scale];
  }

  /** Return a predicate for whether the rectangle between two points is within `margin` of the viewport. */
  #createVisibilityTest(margin) {
    const [[left, top], [right, bottom]] = [
      this.#toWorldCoordinates(0, 0),
      this.#toWorldCoordinates(this.width, this.height),
    ];
    const hasOverlap = (a, b, low, high, extra) => Math.max(a, b) > low - extra && Math.min(a, b) < high + extra;
    return (a, b) => hasOverlap(a.x, b.x, left, right, margin) && hasOverlap(a.y, b.y, top, bottom, margin / 3);
  }

  #paintEdges(edges, scale) {
    const { context } = this;
    const strokeEdges = (selectedEdges, colour, width, alpha) => {
      Object.assign(context, { strokeStyle: colour, lineWidth: width / scale, globalAlpha: alpha });
      for (const edge of selectedEdges.length > MAX_PAINTED_EDGES ? [] : selectedEdges)
        (this.#traceEdge(edge), context.stroke());
    };
    const filterAlpha = hasActiveFilter() ? 0.4 : 1;
    strokeEdges(
      edges,
      colours.edge,
      edges.length > 200 ? 0.9 / devicePixelRatio : 1.25,
      filterAlpha * clamp(30 / Math.sqrt(edges.length), 0.5, 1),
    );
    strokeEdges(
      edges.filter(({ from, to }) => criticalPathIndexes.get(from.name) + 1 === criticalPathIndexes.get(to.name)),
      colours.accent,
      2,
      filterAlpha,
    );
    const selectedTaskEdges = edges.filter(({ from, to }) => ui.task === from.name || ui.task === to.name);
    strokeEdges(selectedTaskEdges, colours.ink, selectedTaskEdges.length > 50 ? 0.5 : 1.5, 1);
  }

  #traceEdge({ from, to, via }) {
    const { context } = this;
    const half = NODE.width / 2;
    let last = from;
    context.beginPath();
    context.moveTo(from.x + half, from.y);
    for (const next of [...via, to]) {
      const [start, end] = [last.x + half, next.x - half];
      const controlOffset = end > start ? (end - start) / 2 : NODE.row;
      context.bezierCurveTo(start + controlOffset, last.y, end - controlOffset, next.y, end, next.y);
      if (next !== to) context.lineTo(next.x + half, next.y);
      last = next;
    }
  }

  #paintCompactNode({ name, x, y }, scale) {
    const { context } = this;
    const task = tasks.get(name);
    const box = [x - NODE.width / 2, y - NODE.height / 2, NODE.width, NODE.height];
    context.globalAlpha = matchesFilter(task) ? ({ pending: 0.35, completed: 0.7 }[task.status] ?? 1) : 0.08;
    context.fillStyle = colours[task.status];
    if (scale < 0.08) context.fillRect(...box);
    else (context.beginPath(), context.roundRect(...box, 12), context.fill());
    if (name !== ui.task && !criticalPathIndexes.has(name)) return;
    Object.assign(context, { strokeStyle: name === ui.task ? colours.ink : colours.accent, lineWidth: 1.5 / scale });
    context.globalAlpha = matchesFilter(task) ? 1 : 0.2;
    (context.beginPath(), context.roundRect(...box, 12), context.stroke());
  }

  #paintCard({ name, x, y }, scale) {
    const { context } = this;
    const task = tasks.get(name);
    const [left, statusColour] = [x - NODE.width / 2, colours[task.status]];
    const isHighlighted = task.status === "running" || task.status === "failed";
    const alpha = matchesFilter(task) ? 1 : 0.2;
    context.beginPath();
    context.roundRect(left, y - NODE.height / 2, NODE.width, NODE.height, 10);
    Object.assign(context, { globalAlpha: 1, fillStyle: alpha < 1 ? colours.well : colours.node }).fill();
    if (isHighlighted) Object.assign(context, { globalAlpha: 0.09 * alpha, fillStyle: statusColour }).fill();
    const border =
      name === ui.task
        ? colours.ink
        : isHighlighted
          ? statusColour
          : criticalPathIndexes.has(name)
            ? colours.accent
            : null;
    context.globalAlpha = alpha * (border ? 1 : 0.6);
    Object.assign(context, {
      strokeStyle: border ?? colours.edge,
      lineWidth: (name === ui.task ? 2 : 1) / scale,
    }).stroke();
    context.globalAlpha = alpha;
    this.#paintStatusIcon(task, left + 19, y);
    const [textColour, maxWidth] = [task.claims.length || blueprint ? colours.ink : colours.soft, NODE.width - 42];
    if (scale < MIN_SCALE_FOR_CAPTIONS) return this.drawText(name, left + 34, y + 1, maxWidth, textColour, 18, 500);
    this.drawText(name, left + 35, y - 8, maxWidth, textColour, 14, 600);
    this.drawText(formatTaskCaption(task), left + 35, y + 10, maxWidth, colours.soft, 12);
  }

  /** A task that completed with no check gets a hollow mark. */
  #paintStatusIcon({ status, verified }, x, y) {
    const { context } = this;
    const isHollow = status === "pending" || (status === "completed" && !verified);
    context.save();
    context.translate(x, y);
    Object.assign(context, { fillStyle: colours[status], strokeStyle: colours[status], lineWidth: 1.6 });
    context.beginPath();
    context.arc(0, 0, isHollow ? 7 : 8, 0, 2 * Math.PI);
    if (isHollow) context.stroke();
    else (context.fill(), (context.strokeStyle = colours.node));
    if (STATUS_ICONS[status]) context.stroke(STATUS_ICONS[status]);
    context.restore();
  }
}
