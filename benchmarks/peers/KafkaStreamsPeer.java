import com.alibaba.fastjson2.JSON;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.utils.Bytes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.processor.PunctuationType;
import org.apache.kafka.streams.processor.api.Processor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;

/** Kafka Streams' Processor API: units in a cached, logged store, and each task's sums recounted from it at a start. */
public final class KafkaStreamsPeer implements Processor<Bytes, byte[], Bytes, byte[]> {
    public static final class Event {
        public String event, experiment, variant;
        public double value;
    }

    /** Its sums are the units, the converted, then three powers each of orders, revenue, errors and clicks. */
    private record Arm(int number, int experimentNumber, String experiment, String variant, double[] sums) {}

    // A unit's value has SIZE bytes for each enrolment, with these offsets.
    private static final int ARM = 0, ORDERS = 4, REVENUE = 8, ERRORS = 16, CLICKS = 20, SIZE = 24;
    private static final byte[] NO_ENROLMENTS = {};

    private final List<Arm> arms = new ArrayList<>();
    private final Map<String, Map<String, Arm>> armsByName = new HashMap<>();
    private final Map<String, Integer> experiments = new HashMap<>();
    private KeyValueStore<Bytes, byte[]> units;
    private KeyValueStore<Integer, String> armNames;
    private long events, reported;

    @Override
    public void init(ProcessorContext<Bytes, byte[]> context) {
        units = context.getStateStore("units");
        armNames = context.getStateStore("arms");
        recount();
        context.schedule(Duration.ofSeconds(1), PunctuationType.WALL_CLOCK_TIME, now -> {
            if (events > reported) {
                var rows = arms.stream().map(arm -> List.of(arm.experiment, arm.variant, arm.sums)).toList();
                var report = Map.of("part", context.taskId().toString(), "events", events, "arms", rows);
                context.forward(new Record<Bytes, byte[]>(null, JSON.toJSONBytes(report), now));
                reported = events;
            }
        });
    }

    @Override
    public void process(Record<Bytes, byte[]> record) {
        Event event = JSON.parseObject(record.value(), Event.class);
        byte[] stored = units.get(record.key());
        byte[] changed;
        if (event.event.equals("exposure")) {
            changed = enrol(stored == null ? NO_ENROLMENTS : stored, event);
        } else {
            changed = stored == null ? null : add(stored, event);
        }
        if (changed != null) {
            units.put(record.key(), changed);
        }
        events++;
    }

    /** Null if the unit is in the experiment already. */
    private byte[] enrol(byte[] stored, Event event) {
        Arm arm = armsByName.getOrDefault(event.experiment, Map.of()).get(event.variant);
        if (arm == null) {
            arm = newArm(event.experiment, event.variant);
            armNames.put(arm.number, JSON.toJSONString(List.of(event.experiment, event.variant)));
        }
        ByteBuffer unit = view(stored);
        for (int at = 0; at < stored.length; at += SIZE) {
            if (arms.get(unit.getInt(at + ARM)).experimentNumber == arm.experimentNumber) {
                return null;
            }
        }
        arm.sums[0]++;
        return view(Arrays.copyOf(stored, stored.length + SIZE)).putInt(stored.length + ARM, arm.number).array();
    }

    /** In place: the array is put back at once, and a copy would only feed the garbage collector. */
    private byte[] add(byte[] stored, Event event) {
        int column = switch (event.event) {
            case "purchase" -> ORDERS;
            case "error" -> ERRORS;
            default -> CLICKS;
        };
        int first = column == ORDERS ? 2 : column == ERRORS ? 8 : 11;
        ByteBuffer unit = view(stored);
        for (int at = 0; at < stored.length; at += SIZE) {
            double[] sums = arms.get(unit.getInt(at + ARM)).sums;
            int count = unit.getInt(at + column);
            unit.putInt(at + column, count + 1);
            move(sums, first, count, count + 1);
            if (column == ORDERS) {
                double revenue = unit.getDouble(at + REVENUE);
                unit.putDouble(at + REVENUE, revenue + event.value);
                move(sums, 5, revenue, revenue + event.value);
                sums[1] += count == 0 ? 1 : 0;
            }
        }
        return stored;
    }

    private void recount() {
        // A processor may be closed and started again.
        arms.clear();
        armsByName.clear();
        for (String names; (names = armNames.get(arms.size())) != null; ) {
            List<String> pair = JSON.parseArray(names, String.class);
            newArm(pair.get(0), pair.get(1));
        }
        try (var all = units.all()) {
            while (all.hasNext()) {
                ByteBuffer unit = view(all.next().value);
                for (int at = 0; at < unit.limit(); at += SIZE) {
                    double[] sums = arms.get(unit.getInt(at + ARM)).sums;
                    sums[0]++;
                    sums[1] += unit.getInt(at + ORDERS) > 0 ? 1 : 0;
                    move(sums, 2, 0, unit.getInt(at + ORDERS));
                    move(sums, 5, 0, unit.getDouble(at + REVENUE));
                    move(sums, 8, 0, unit.getInt(at + ERRORS));
                    move(sums, 11, 0, unit.getInt(at + CLICKS));
                }
            }
        }
    }

    private Arm newArm(String experiment, String variant) {
        experiments.putIfAbsent(experiment, experiments.size());
        Arm arm = new Arm(arms.size(), experiments.get(experiment), experiment, variant, new double[14]);
        arms.add(arm);
        armsByName.computeIfAbsent(experiment, name -> new HashMap<>()).put(variant, arm);
        return arm;
    }

    private static void move(double[] sums, int first, double from, double to) {
        sums[first] += to - from;
        sums[first + 1] += to * to - from * from;
        sums[first + 2] += to * to * to - from * from * from;
    }

    private static ByteBuffer view(byte[] bytes) {
        return ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN);
    }

    public static void main(String[] arguments) {
        String kafka = arguments[0], name = arguments[2], seconds = arguments[3], store = arguments[4];
        var supplier = store.equals("memory")
                ? Stores.inMemoryKeyValueStore("units") : Stores.persistentKeyValueStore("units");
        var units = Stores.keyValueStoreBuilder(supplier, Serdes.Bytes(), Serdes.ByteArray()).withCachingEnabled();
        var arms = Stores.keyValueStoreBuilder(Stores.inMemoryKeyValueStore("arms"), Serdes.Integer(), Serdes.String());
        Topology topology = new Topology()
                .addSource("events", name + "-events")
                .addProcessor("fold", KafkaStreamsPeer::new, "events")
                .addStateStore(units, "fold")
                .addStateStore(arms, "fold")
                .addSink("sums", name + "-sums", "fold");

        Properties settings = new Properties();
        settings.put("application.id", name);
        settings.put("bootstrap.servers", kafka);
        settings.put("state.dir", "state");
        settings.put("default.key.serde", Serdes.BytesSerde.class);
        settings.put("default.value.serde", Serdes.ByteArraySerde.class);
        settings.put("commit.interval.ms", 1000 * Long.parseLong(seconds));
        // Room for every unit, so that each reaches the store and the changelog once a commit.
        settings.put("statestore.cache.max.bytes", 512L << 20);
        settings.put("consumer.isolation.level", "read_committed");
        settings.put("consumer.receive.buffer.bytes", 1 << 20);
        settings.put("producer.batch.size", 256 << 10);

        KafkaStreams streams = new KafkaStreams(topology, settings);
        streams.setStateListener((state, before) -> {
            if (state == KafkaStreams.State.ERROR) {
                Runtime.getRuntime().halt(1);
            }
        });
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            Runtime.getRuntime().halt(streams.close(Duration.ofMinutes(2)) ? 0 : 1);
        }));
        streams.start();
    }
}
