// Lists the tensors of a resident set. It maps nothing, so it needs no CANN.
//
//     tensors NAME [ADDRESS]

#include <npud.h>

#include <iostream>
#include <memory>
#include <stdexcept>

namespace {

void check(npud_status status) {
  if (status != NPUD_OK) throw std::runtime_error(npud_error_message());
}

struct Close {
  void operator()(npud_client *client) const { npud_client_close(client); }
  void operator()(npud_set *set) const { npud_set_close(set); }
};

template <typename Struct>
Struct sized() {
  Struct value{};
  value.struct_size = sizeof value;
  return value;
}

void list(const char *set_name, const char *address) {
  npud_client *new_client;
  check(npud_connect(address, nullptr, &new_client));
  const std::unique_ptr<npud_client, Close> client(new_client);

  const npud_name name{set_name, nullptr, nullptr};
  auto options = sized<npud_set_options>();
  options.flags = NPUD_LEAVE_PARKED;
  npud_set *new_set;
  check(npud_set_lookup(client.get(), &name, &options, &new_set));
  const std::unique_ptr<npud_set, Close> set(new_set);

  auto info = sized<npud_set_info>();
  check(npud_set_get_info(set.get(), &info));
  for (size_t index = 0; index < info.tensor_count; index++) {
    auto tensor = sized<npud_tensor>();
    check(npud_set_get_tensor(set.get(), index, &tensor));
    std::cout << tensor.name << ' ' << tensor.dtype;
    for (size_t axis = 0; axis < tensor.rank; axis++) std::cout << ' ' << tensor.shape[axis];
    std::cout << '\n';
  }
}

}  // namespace

int main(int argc, char **argv) try {
  if (argc < 2) throw std::invalid_argument("usage: tensors NAME [ADDRESS]");
  list(argv[1], argc > 2 ? argv[2] : nullptr);
  return 0;
} catch (const std::exception &error) {
  std::cerr << "tensors: " << error.what() << '\n';
  return 1;
}
